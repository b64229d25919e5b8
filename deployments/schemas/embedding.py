"""Embedding: its request and its result."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

import numpy as np
from pydantic import WithJsonSchema
from typing_extensions import TypedDict

from deployments.schemas.base import Count, RequestModel, Text, Texts, Truncate

# A numpy array, which orjson serializes without creating a Python object per number.
Vectors = Annotated[Any, WithJsonSchema({"type": "array", "items": {"type": "array", "items": {"type": "number"}}})]


class TextsRequest(RequestModel):
    texts: Texts
    model: Text | None = None
    max_length: Count | None = None
    truncate: Truncate | None = None  # None uses the checkpoint's truncation_side
    prompt_name: Text | None = None
    input_type: Literal["query", "document", "classification", "clustering"] | None = None


class EmbedRequest(TextsRequest):
    dimensions: Count | None = None
    normalize: bool = True


@dataclass
class Embeddings:
    vectors: np.ndarray  # (texts, dimensions), float32
    lengths: list[int]  # in tokens
    truncated: list[int]

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def slice_rows(self, start: int, end: int) -> "Embeddings":
        """Return the rows from `start` to `end`, with `truncated` relative to `start`."""
        truncated = [index - start for index in self.truncated if start <= index < end]
        return Embeddings(self.vectors[start:end], self.lengths[start:end], truncated)


@dataclass
class RaggedArrays:
    """One array for each text: (tokens, dimensions) for per-token vectors, and (2, entries) for a sparse one."""

    arrays: list[np.ndarray]
    truncated: list[int]


class SparseValue(TypedDict):
    index: int
    value: float


class EmbedderApi(Protocol):
    """Implemented by `EmbeddingModel`."""

    async def embed(self, request: EmbedRequest) -> Embeddings: ...

    async def embed_all(self, request: TextsRequest) -> RaggedArrays:
        """Return one vector per token of each text, without pooling."""


class SparseEmbedderApi(Protocol):
    """Implemented by `SparseEmbeddingModel`."""

    async def embed_sparse(self, request: TextsRequest) -> RaggedArrays:
        """Return a (2, entries) array for each text: the vocabulary indices, and their weights."""
