"""The config file: its schema, its loader, and the registry of model kinds."""
