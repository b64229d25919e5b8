"""Maps alternative spellings of a path to its route, before routing and authentication."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/(.+?)/(chat/completions|completions|embeddings)")
_AZURE_RESOURCE = re.compile(r"/openai(?:/v1)?/(chat/completions|completions|embeddings|models(?:/.+)?)")


def normalize_path(path: str) -> str:
    """Remove a trailing slash, and translate Azure OpenAI's paths. A deployment name is a model name or an alias."""
    path = path.removesuffix("/") or path
    if match := _AZURE_DEPLOYMENT.fullmatch(path):
        return f"/models/{match[1]}/v1/{match[2]}"
    if match := _AZURE_RESOURCE.fullmatch(path):
        return f"/v1/{match[1]}"
    return path


class PathNormalizationMiddleware:
    """Applies `normalize_path` to each request. Many clients would not follow a redirect of a POST."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            route_path = scope["path"].removeprefix(scope.get("root_path", ""))
            scope["path"] = scope["path"].removesuffix(route_path) + normalize_path(route_path)
        await self._app(scope, receive, send)
