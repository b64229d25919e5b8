"""Certificates, calibration, the cascade and the audit."""
