"""Appellate: the Ray Serve deployments and all that they run."""
