"""Chat and text completion."""
