"""The router's operations, which depend on neither Ray nor HTTP."""
