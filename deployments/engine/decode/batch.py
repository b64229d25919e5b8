"""The inputs of one forward pass of the decode engine, and their transfer to the device in a single copy."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from deployments.engine.attention.paged import ArrayT, AttentionGroup

Shape = tuple[int, ...]
_MappedT = TypeVar("_MappedT")


class DecodeBatch(NamedTuple, Generic[ArrayT]):
    """A packed batch. Its fields are numpy arrays on the host, tensors on the device, or those arrays' shapes."""

    input_ids: ArrayT  # (tokens,)
    positions: ArrayT  # (tokens,)
    block_ids: ArrayT  # (tokens,): the KV cache block that each token is written to
    dropout_mask_ids: ArrayT  # (tokens,)
    logits_indices: ArrayT  # the tokens whose logits are computed
    groups: tuple[AttentionGroup[ArrayT], ...]

    def map_arrays(self, function: Callable[[ArrayT], _MappedT]) -> "DecodeBatch[_MappedT]":
        """Return a batch with `function` applied to each array, always in the same order."""
        return DecodeBatch(
            input_ids=function(self.input_ids),
            positions=function(self.positions),
            block_ids=function(self.block_ids),
            dropout_mask_ids=function(self.dropout_mask_ids),
            logits_indices=function(self.logits_indices),
            groups=tuple(AttentionGroup(*map(function, group)) for group in self.groups),
        )

    def list_arrays(self) -> list[ArrayT]:
        """Return every array, in the order in which `map_arrays` visits them."""
        arrays: list[ArrayT] = []
        self.map_arrays(arrays.append)
        return arrays


def pack_batch(batch: DecodeBatch[np.ndarray]) -> tuple[np.ndarray, DecodeBatch[Shape]]:
    """Return the batch's arrays concatenated into one flat buffer, and the shapes that `unpack_batch` needs."""
    buffer = np.concatenate([array.ravel() for array in batch.list_arrays()])
    return buffer, batch.map_arrays(lambda array: array.shape)


def unpack_batch(buffer: Tensor, shapes: DecodeBatch[Shape]) -> DecodeBatch[Tensor]:
    """Invert `pack_batch`. The tensors are views of `buffer`, so a replayed CUDA graph reads its new contents."""
    chunks = iter(buffer.split([math.prod(shape) for shape in shapes.list_arrays()]))

    def take_chunk(shape: Shape) -> Tensor:
        chunk = next(chunks)
        return chunk if len(shape) == 1 else chunk.view(shape)

    return shapes.map_arrays(take_chunk)
