"""Checks served decisions against the reference, and stores the results."""
