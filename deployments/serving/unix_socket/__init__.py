"""RPC over a Unix socket to a replica on the router's node, which saves the milliseconds that a Serve handle costs."""
