"""Requests, results and the interfaces between deployments."""
