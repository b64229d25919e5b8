"""The HTTP application: routes, authentication, admission control and error responses."""
