"""The verdict on a calibration, and its HTML report."""
