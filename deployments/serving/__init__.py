"""The integration with Ray Serve: replicas, clients, transports, status and metrics."""
