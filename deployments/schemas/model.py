"""The interface that model deployments of every kind implement."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from deployments.schemas.base import BoundedList, RequestModel, Text, Texts, TokenId


class TokenizeRequest(RequestModel):
    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: Text | None = None


def _wrap_sequence(ids: Any) -> Any:
    """Wrap a flat list of token ids into a batch of one sequence."""
    return [ids] if isinstance(ids, list) and ids and not isinstance(ids[0], list) else ids


class DecodeRequest(RequestModel):
    ids: Annotated[
        BoundedList[BoundedList[TokenId]],
        BeforeValidator(_wrap_sequence, json_schema_input_type=list[int] | list[list[int]]),
    ]
    skip_special_tokens: bool = True


@dataclass
class ModelInfo:
    """A replica's report on its loaded model."""

    device: str
    dtype: str
    threads: int
    max_length: int
    batch_tokens: int
    weight_bytes: int
    occupancy: dict[str, int]
    details: dict[str, Any] = field(default_factory=dict)


class TokenSpan(TypedDict):
    id: int
    text: str
    special: bool
    start: int | None  # in UTF-8 bytes
    stop: int | None


class ModelApi(Protocol):
    """Implemented by `models.base.Model`."""

    async def get_info(self) -> ModelInfo: ...

    async def tokenize(self, request: TokenizeRequest) -> list[list[TokenSpan]]: ...

    async def decode(self, request: DecodeRequest) -> list[str]: ...
