"""Forward passes of the supported architectures."""
