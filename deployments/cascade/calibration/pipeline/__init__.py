"""The calibration pipeline: from rows and a `Measurer` to a certificate, with no HTTP and no printing."""
