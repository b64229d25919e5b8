"""The route class that every endpoint uses, and the `APIRouter` that registers a protocol's endpoints with it."""

import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_type_hints
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect

from deployments.api.admission import AdmissionSlot
from deployments.api.auth import AccessLevel, check_api_key
from deployments.api.responses import ErrorFormatter, EventStreamResponse, build_json_response, format_native_error
from deployments.common.context import current_request, start_request
from deployments.common.errors import BadRequestError, format_validation_errors, to_service_error
from deployments.operations.registry import ModelRegistry
from deployments.schemas.unknown_fields import LenientValidation

Endpoint = TypeVar("Endpoint", bound=Callable[..., Awaitable[Any]])
_REQUEST_ID_PATTERN = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is at fault (429: retry after `Retry-After`); the body names the cause"},
    503: {"description": "A model is down"},
    504: {"description": "The deadline passed"},
}


@dataclass(frozen=True)
class RouteOptions:
    access: AccessLevel = "api_key"
    format_error: ErrorFormatter = format_native_error
    lenient_validation: bool = False  # ignore unknown fields, as `schemas/unknown_fields.py` specifies
    check_raw_body: Callable[[Any], None] | None = None  # receives the parsed JSON before validation, and may raise


class ServiceRoute(APIRoute):
    """Admits a request, validates its body, calls the endpoint, and serializes the result.

    FastAPI matches the route and documents it. Its request handler is replaced, since that cannot pass a validation
    context to pydantic, limit a body's structure before parsing it, or serialize a numpy array.

    An endpoint may declare path parameters, `request` and `body`. It returns JSON content, a `Response`, or an async
    generator of server-sent events. The exception handlers in `app.py` turn its errors into responses.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], options: RouteOptions, **kwargs: Any) -> None:
        super().__init__(path, endpoint, **kwargs)
        self.options = options
        parameter_types = get_type_hints(endpoint, include_extras=True)
        self._body_adapter = TypeAdapter(parameter_types["body"]) if "body" in parameter_types else None

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self._handle_request

    async def _handle_request(self, request: Request) -> Response:
        """Admit the request, call the endpoint and return its response. Raise a failure as a `ServiceError`."""
        try:
            with ExitStack() as cleanup:
                slot = cleanup.enter_context(admit_request(request, self.options.access))
                result = await self.endpoint(**await self._read_arguments(request, slot))
                return await self._build_response(result, cleanup)
        except ClientDisconnect:
            raise
        except Exception as error:
            # Starlette would log an unexpected exception's message, which may quote a prompt.
            raise to_service_error(error) from None

    async def _read_arguments(self, request: Request, slot: AdmissionSlot) -> dict[str, Any]:
        """Return the keyword arguments that the endpoint declares."""
        arguments = {field.name: request.path_params[field.name] for field in self.dependant.path_params}
        if self.dependant.request_param_name:
            arguments[self.dependant.request_param_name] = request
        if self._body_adapter:
            raw_body = await request.app.state.admission.read_json(request, slot)
            arguments["body"] = self._validate_body(self._body_adapter, raw_body)
        return arguments

    def _validate_body(self, adapter: TypeAdapter[Any], raw_body: Any) -> Any:
        """Return the validated body, and list its ignored fields in the `x-ignored-fields` response header."""
        if self.options.check_raw_body:
            self.options.check_raw_body(raw_body)
        leniency = LenientValidation() if self.options.lenient_validation else None
        try:
            body = adapter.validate_python(raw_body, from_attributes=True, context=leniency)
        except ValidationError as error:
            details = [{**detail, "loc": detail["loc"] or ["body"]} for detail in error.errors()[:3]]
            raise BadRequestError(format_validation_errors(details)) from None
        if leniency and leniency.ignored_fields:
            field_names = [quote(name, safe="")[:64] for name in sorted(leniency.ignored_fields)]
            current_request.get().response_headers["x-ignored-fields"] = ",".join(field_names)
        return body

    async def _build_response(self, result: Any, cleanup: ExitStack) -> Response:
        """Wrap an endpoint's result in a response. A stream takes ownership of `cleanup`, which holds the slot."""
        if isinstance(result, Response):
            return result
        if inspect.isasyncgen(result):
            first_event = await anext(result)  # an error before the first event gets an HTTP error status
            return EventStreamResponse(first_event, result, self.options.format_error, cleanup.pop_all())
        return build_json_response(result, headers=current_request.get().response_headers)


class ProtocolRouter(APIRouter):
    """The routes of one protocol. `default_options` applies to each route that is registered without options."""

    def __init__(self, tag: str, registry: ModelRegistry, default_options: RouteOptions | None = None) -> None:
        super().__init__(tags=[tag])
        self._registry = registry
        self._default_options = default_options or RouteOptions()

    def register_endpoint(
        self,
        method: Literal["GET", "POST"],
        paths: Sequence[str],
        *,
        options: RouteOptions | None = None,
        examples: dict[str, Any] | None = None,
        example_kind: str = "embedder",
        **kwargs: Any,
    ) -> Callable[[Endpoint], Endpoint]:
        """Return a decorator that adds a `ServiceRoute` for each path. `kwargs` are passed to `APIRoute`.

        The OpenAPI document shows `examples` as request bodies, and a model of `example_kind` for `{name}`. Its
        operation ids derive from `name=`, or else from the endpoint's name, and generated clients depend on them.
        """
        route_options = options or self._default_options

        def add_routes(endpoint: Endpoint) -> Endpoint:
            for path in paths:
                route = ServiceRoute(
                    path,
                    endpoint,
                    route_options,
                    methods=[method],
                    tags=self.tags,
                    summary=endpoint.__doc__,
                    responses=_ERROR_RESPONSES,
                    openapi_extra=self._build_openapi_extra(path, route_options.access, examples, example_kind),
                    **kwargs,
                )
                self.routes.append(route)
            return endpoint

        return add_routes

    def _build_openapi_extra(
        self, path: str, access: AccessLevel, examples: dict[str, Any] | None, example_kind: str
    ) -> dict[str, Any]:
        """Return the parts of an OpenAPI operation that FastAPI cannot derive from the endpoint's signature."""
        extra: dict[str, Any] = {"security": [] if access == "public" else [{"key": []}, {}]}
        if "{name" in path:
            model_names = (name for name, model in self._registry.models.items() if model.kind == example_kind)
            parameter = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            extra["parameters"] = [{**parameter, "example": next(model_names, example_kind)}]
        if examples:
            content = {"examples": {name: {"value": value} for name, value in examples.items()}}
            extra["requestBody"] = {"content": {"application/json": content}}
        return extra


def admit_request(request: Request, access: AccessLevel) -> AbstractContextManager[AdmissionSlot]:
    """Set `current_request` and check the API key. Return a context manager that counts the request as in flight."""
    config = request.app.state.config
    request_id = request.headers.get("x-request-id", "")  # Serve sets it if the client has not, and echoes it
    start_request(config.limits.deadline_s, request_id if _REQUEST_ID_PATTERN.fullmatch(request_id) else None)
    check_api_key(config, access, request.headers)
    return request.app.state.admission.acquire_slot(ignore_limit=access == "public")  # health checks always pass


def build_model_paths(path: str) -> list[str]:
    """Return `path`, and the same path under `/models/{name}`."""
    return [path, "/models/{name:path}" + path]


def get_path_model(request: Request) -> str | None:
    """Return the `{name}` in the request's path, or None if its route has no such parameter."""
    return request.path_params.get("name")
