"""Making a certificate, and its report, from recorded outputs."""
