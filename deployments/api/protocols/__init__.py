"""The routes and the wire formats: one module for each protocol."""
