"""OpenAI's routes."""

from deployments.api.responses import format_openai_error
from deployments.api.routing import RouteOptions

OPENAI_OPTIONS = RouteOptions(format_error=format_openai_error, lenient_validation=True)
