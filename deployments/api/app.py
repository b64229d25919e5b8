"""Assembles the FastAPI application from the protocols' routers, the middleware and the exception handlers."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.api.admission import AdmissionController
from deployments.api.paths import PathNormalizationMiddleware
from deployments.api.protocols import classification, cohere, native, tei, verification
from deployments.api.protocols.openai import embeddings, generation
from deployments.api.responses import build_json_response, format_native_error, format_openai_error
from deployments.api.routing import ProtocolRouter, RouteOptions, admit_request
from deployments.common.errors import NotFoundError, ServiceError
from deployments.config.application import Config
from deployments.operations.wiring import Operations

# `native` is last, since its POST /models/{name} matches every path under /models/.
_PROTOCOLS = (embeddings, generation, cohere, tei, verification, classification, native)
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "2"}}
_CLIENT_CLOSED_REQUEST = 499


def build_http_app(config: Config, operations: Operations, admission: AdmissionController) -> FastAPI:
    app = FastAPI(
        title="Appellate",
        version=version("appellate"),
        openapi_url=None,  # FastAPI's own documentation routes would not check the API key
        redirect_slashes=False,
        # Serve has its own metrics, and FastAPI's traces and logs of an error may quote a prompt.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={
            ServiceError: _handle_service_error,
            HTTPException: _handle_unmatched_route,
            ClientDisconnect: _handle_client_disconnect,
        },
    )
    app.state.config = config
    app.state.registry = operations.registry
    app.state.admission = admission
    app.add_middleware(PathNormalizationMiddleware)
    if config.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    routers = [_create_docs_router(operations), *(protocol.create_router(operations) for protocol in _PROTOCOLS)]
    for router in routers:
        app.routes.extend(router.routes)  # before FastAPI 0.137, `include_router` rebuilds a route without its options
    return app


def _create_docs_router(operations: Operations) -> APIRouter:
    router = ProtocolRouter("docs", operations.registry)

    @router.register_endpoint("GET", ["/openapi.json"], include_in_schema=False)
    async def get_openapi_document(request: Request) -> Any:
        document = request.app.openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document

    @router.register_endpoint("GET", ["/docs"], include_in_schema=False)
    async def get_swagger_ui() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="Appellate")

    return router


async def _handle_service_error(request: Request, error: ServiceError) -> Response:
    return _reject_request(request, error, request.scope["route"].options)


async def _handle_unmatched_route(request: Request, error: HTTPException) -> Response:
    """Respond with 404 or 405, but only to a request that passes authentication and admission control."""
    is_openai_path = error.status_code == 404 and "/v1/" in request.scope["path"]
    options = RouteOptions(format_error=format_openai_error if is_openai_path else format_native_error)
    try:
        with admit_request(request, options.access):
            content = options.format_error(NotFoundError(f"{error.detail}; /docs lists the routes"))
            return build_json_response(content, error.status_code, error.headers)
    except ServiceError as admission_error:
        return _reject_request(request, admission_error, options)


async def _handle_client_disconnect(request: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=_CLIENT_CLOSED_REQUEST)


def _reject_request(request: Request, error: ServiceError, options: RouteOptions) -> Response:
    """Record the error in the metrics, and return its response in the route's error format."""
    if options.access != "public":
        request.app.state.registry.record_rejection(error)
    return build_json_response(options.format_error(error), error.status, _ERROR_HEADERS.get(error.status))
