"""The default backend for a packed batch: each sequence attends only to itself."""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

from torch import Tensor

from deployments.engine.attention.backend import AttentionParams
from deployments.engine.attention.kernels import attend
from deployments.engine.tokenizer import TokenizedInput


class SequenceSlice(NamedTuple):
    """The tokens `start` to `end` of a sequence, stored at `offset` in the packed batch."""

    offset: int
    sequence: TokenizedInput
    start: int
    end: int
    prefix: slice | None = None  # the span of its shared prefix in the packed batch

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def span(self) -> slice:
        """The indices of this slice's tokens in the packed batch."""
        return slice(self.offset, self.offset + self.end - self.start)


class PackedAttention:
    """Batches adjacent sequences of equal length. With `batch_invariant`, uses one call per sequence."""

    def __init__(self, batch: list[TokenizedInput], batch_invariant: bool = False) -> None:
        self.lengths = [len(sequence) for sequence in batch]
        *self.starts, self.end = accumulate(self.lengths, initial=0)
        self.slices = [
            SequenceSlice(offset, sequence, 0, len(sequence))
            for offset, sequence in zip(self.starts, batch, strict=True)
        ]
        # The (sequence length, sequence count) of each attention call.
        if batch_invariant:
            self._call_shapes = [(length, 1) for length in self.lengths]
        else:
            self._call_shapes = [(length, len(list(group))) for length, group in groupby(self.lengths)]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if self.lengths == [query.shape[2]]:
            return attend(query, key, value, params).transpose(1, 2)
        output = allocate_output(query, self.end)
        offset = 0
        for length, count in self._call_shapes:
            q, k, v, output_rows = (_view_as_rows(x, offset, count, length) for x in (query, key, value, output))
            output_rows.copy_(attend(q, k, v, params))
            offset += count * length
        return output.transpose(1, 2)


def allocate_output(query: Tensor, token_count: int) -> Tensor:
    """Return an uninitialized tensor shaped as `query`, with the padding after `token_count` tokens zeroed.

    Its memory is token-major, as transformers expects.
    """
    _, head_count, padded_count, head_size = query.shape
    output = query.new_empty(1, padded_count, head_count, head_size)
    if token_count < padded_count:
        output[:, token_count:] = 0
    return output.transpose(1, 2)


def _view_as_rows(packed: Tensor, offset: int, count: int, length: int) -> Tensor:
    """Return a view of (1, heads, tokens, head_size), from token `offset`, as (count, heads, length, head_size)."""
    _, head_stride, token_stride, element_stride = packed.stride()
    shape = (count, packed.shape[1], length, packed.shape[3])
    strides = (length * token_stride, head_stride, token_stride, element_stride)
    return packed.as_strided(shape, strides, int(packed.storage_offset()) + offset * token_stride)
