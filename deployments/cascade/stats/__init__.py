"""The statistics behind a certificate and its audit. They need only numpy and scipy."""
