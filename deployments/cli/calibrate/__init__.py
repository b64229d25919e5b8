"""`appellate calibrate`: its input files, its calls to the service, and its output."""
