"""OpenAI's chat completions, text completions and model list."""

import time
from collections.abc import AsyncGenerator
from typing import Literal, TypeVar, cast

from fastapi import APIRouter, Request
from typing_extensions import TypedDict

from deployments.api.protocols import unsupported
from deployments.api.protocols.openai import OPENAI_OPTIONS
from deployments.api.routing import ProtocolRouter, build_model_paths, get_path_model
from deployments.operations.wiring import Operations
from deployments.schemas.base import RequestModel, Text
from deployments.schemas.generation.chat import ChatCompletion, ChatRequest
from deployments.schemas.generation.completion import CompletionRequest, TextCompletion
from deployments.schemas.generation.sampling import SamplingOptions

GenerationRequest = TypeVar("GenerationRequest", bound=SamplingOptions)
_PLACEHOLDER_MODEL = "dummy"  # huggingface_hub sends this name when its client has only a URL


class StreamOptions(RequestModel):
    include_usage: bool = False
    include_obfuscation: bool = False


class StreamingFields(RequestModel):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Text | None = None


class ChatBody(ChatRequest, StreamingFields):
    unsupported = unsupported.CHAT


class CompletionBody(CompletionRequest, StreamingFields):
    unsupported = unsupported.COMPLETION


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    kind: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def create_router(operations: Operations) -> APIRouter:
    registry = operations.registry
    router = ProtocolRouter("generation", registry, OPENAI_OPTIONS)
    start_time = int(time.time())

    def build_model_card(model_name: str) -> ModelCard:
        kind = registry.models[model_name].kind
        return ModelCard(id=model_name, object="model", created=start_time, owned_by="appellate", kind=kind)

    @router.register_endpoint(
        "POST",
        [*build_model_paths("/v1/chat/completions"), "/chat/completions"],
        name="chat_completion",
        examples={"hello": {"messages": [{"role": "user", "content": "Name a city in France."}], "max_tokens": 20}},
        example_kind="generator",
        response_model=ChatCompletion,
    )
    async def create_chat_completion(
        request: Request, body: ChatBody
    ) -> ChatCompletion | AsyncGenerator[ChatCompletion, None]:
        """Generate a chat completion, optionally streamed"""
        chat_request = _convert_body(body, ChatRequest, get_path_model(request))
        if body.stream:
            return operations.chat.stream(chat_request, body.stream_options.include_usage)
        return await operations.chat.complete(chat_request)

    @router.register_endpoint(
        "POST",
        [*build_model_paths("/v1/completions"), "/completions"],
        name="text_completion",
        examples={"city": {"prompt": "The capital of France is", "max_tokens": 20}},
        example_kind="generator",
        response_model=TextCompletion,
    )
    async def create_text_completion(
        request: Request, body: CompletionBody
    ) -> TextCompletion | AsyncGenerator[TextCompletion, None]:
        """Generate a text completion, optionally streamed"""
        completion_request = _convert_body(body, CompletionRequest, get_path_model(request))
        if body.stream:
            return operations.completions.stream(completion_request, body.stream_options.include_usage)
        return await operations.completions.complete(completion_request)

    @router.register_endpoint("GET", ["/v1/models", "/models"], name="models")
    async def list_models() -> ModelList:
        """List the models"""
        return {"object": "list", "data": [build_model_card(model_name) for model_name in registry.models]}

    @router.register_endpoint("GET", ["/v1/models/{name:path}"], name="model")
    async def get_model(request: Request) -> ModelCard:
        """Describe one model"""
        return build_model_card(registry.resolve_model(get_path_model(request)))

    return router


def _convert_body(
    body: SamplingOptions, request_type: type[GenerationRequest], path_model: str | None
) -> GenerationRequest:
    """Copy a validated body into `request_type`, without the HTTP-only fields. `path_model` overrides `body.model`."""
    fields = {name: getattr(body, name) for name in request_type.model_fields}
    body_model = None if body.model == _PLACEHOLDER_MODEL else body.model
    fields["model"] = path_model or body_model
    return cast(GenerationRequest, request_type.model_construct(**fields))
