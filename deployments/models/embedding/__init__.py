"""Dense and sparse embedding models."""
