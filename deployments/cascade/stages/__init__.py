"""The stand-ins that a request passes through before the reference."""
