"""`appellate verify`: its journal, the requests in flight, and its summary."""
