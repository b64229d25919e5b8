"""Attention for a causal model whose prompts share a prefix, which is computed once."""

from typing import Any

import torch
from torch import Tensor

from deployments.engine.attention.backend import AttentionParams
from deployments.engine.attention.kernels import attend
from deployments.engine.attention.packed import SequenceSlice, allocate_output
from deployments.engine.tokenizer import TokenizedInput

_MIN_PREFIX_TOKENS = 16


class SharedPrefixAttention:
    """The batch holds each prefix once, followed by the suffix of each sequence that starts with it."""

    def __init__(self, batch: list[TokenizedInput]) -> None:
        indices_by_prefix: dict[tuple[int, ...], list[int]] = {}
        for index, sequence in enumerate(batch):
            prefix_ids = tuple(sequence.ids[: max(sequence.shared_prefix_length, _MIN_PREFIX_TOKENS)])
            indices_by_prefix.setdefault(prefix_ids, []).append(index)
        self.starts = [0] * len(batch)  # the offset of each suffix, minus the length of its prefix
        self.end = 0
        self.slices: list[SequenceSlice] = []
        for indices in indices_by_prefix.values():
            prefix_length = get_shared_prefix_length([batch[index] for index in indices])
            prefix = self._append_slice(batch[indices[0]], 0, prefix_length, None) if prefix_length else None
            for index in indices:
                self.starts[index] = self.end - prefix_length
                self._append_slice(batch[index], prefix_length, len(batch[index]), prefix)

    def _append_slice(self, sequence: TokenizedInput, start: int, end: int, prefix: slice | None) -> slice:
        """Append the tokens `start` to `end` of `sequence` to the packed batch, and return their span in it."""
        self.slices.append(SequenceSlice(self.end, sequence, start, end, prefix))
        self.end += end - start
        return self.slices[-1].span

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        output = allocate_output(query, self.end)
        for seq_slice in self.slices:
            span = seq_slice.span
            context_key = _gather_context(key, seq_slice.prefix, span)
            context_value = _gather_context(value, seq_slice.prefix, span)
            output[:, :, span] = attend(query[:, :, span], context_key, context_value, params)
        return output.transpose(1, 2)


def _gather_context(key_or_value: Tensor, prefix: slice | None, span: slice) -> Tensor:
    """Return the keys or values of the tokens in `prefix`, followed by those in `span`."""
    if not prefix:
        return key_or_value[:, :, span]
    return torch.cat((key_or_value[:, :, prefix], key_or_value[:, :, span]), 2)


def get_shared_prefix_length(sequences: list[TokenizedInput]) -> int:
    """Return the length of the sequences' common prefix, capped so that each has a suffix of at least one token."""
    if len(sequences) < 2:
        return 0
    # The common prefix of the lexicographic extremes is common to all.
    first_ids = min(sequence.ids for sequence in sequences)
    last_ids = max(sequence.ids for sequence in sequences)
    max_length = min(map(len, sequences)) - 1
    return next((index for index in range(max_length) if first_ids[index] != last_ids[index]), max_length)
