"""The config of each model kind."""
