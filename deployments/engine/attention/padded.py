"""The GPU backend for a packed batch: gathers the sequences into padded rows, for one masked call per layer."""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.engine.attention.backend import AttentionParams
from deployments.engine.attention.grouping import GPU_PADDING_TOLERANCE, group_rows
from deployments.engine.attention.kernels import attend, attend_masked, build_position_mask, to_additive_mask
from deployments.engine.attention.packed import PackedAttention, SequenceSlice
from deployments.engine.attention.shared_prefix import SharedPrefixAttention
from deployments.engine.device import to_device

_MAX_KEYS = 1 << 16  # bounds the copies that one call makes
_MAX_GROUPED_LENGTH = 2048  # a longer sequence saturates the GPU by itself, and its mask would be large


class PaddedAttention:
    def __init__(self, backend: PackedAttention | SharedPrefixAttention, device: torch.device) -> None:
        self._device = device
        self.end = backend.end
        self.lengths = [seq_slice.length for seq_slice in backend.slices]
        groups = _group_slices(backend.slices)
        self._groups = [_PaddedGroup(group, device) for group in groups]
        self._inverse_order: Tensor | None = None  # restores the batch's order to the groups' concatenated outputs
        if len(groups) > 1:
            order = np.concatenate([np.r_[seq_slice.span] for group in groups for seq_slice in group])
            self._inverse_order = to_device(order.argsort(), device)
        self._sequence_mask: Tensor | None = None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        outputs = [group.attend(query, key, value, params) for group in self._groups]
        if self._inverse_order is None:
            return outputs[0]
        return torch.cat(outputs, 1)[:, self._inverse_order.to(query.device)]

    def get_sequence_mask(self, dtype: torch.dtype) -> Tensor:
        """Return an additive mask, (sequences, 1, tokens), that limits each sequence to its own tokens."""
        if self._sequence_mask is None:
            visible = np.eye(len(self.lengths), dtype=bool).repeat(self.lengths, 1)
            self._sequence_mask = to_additive_mask(to_device(visible[:, None], self._device), dtype)
        return self._sequence_mask


def _group_slices(slices: list[SequenceSlice]) -> list[list[SequenceSlice]]:
    """Return the slices of each attention call, sorted by offset. A very long sequence gets a call of its own."""
    short_slices = [seq_slice for seq_slice in slices if seq_slice.end <= _MAX_GROUPED_LENGTH]
    row_sizes = [(seq_slice.length, seq_slice.end) for seq_slice in short_slices]
    groups = [
        sorted((short_slices[index] for index in indices), key=attrgetter("offset"))
        for indices in group_rows(row_sizes, GPU_PADDING_TOLERANCE, _MAX_KEYS)
    ]
    return groups + [[seq_slice] for seq_slice in slices if seq_slice.end > _MAX_GROUPED_LENGTH]


class _GatherIndices(NamedTuple):
    """Advanced indices that gather a group's padded rows from the packed batch, and then remove the padding."""

    batch: Tensor  # (1, 1): always 0
    query_heads: Tensor  # (heads, 1)
    kv_heads: Tensor  # (heads, 1): repeats each KV head for its GQA group
    query_tokens: Tensor  # (rows, 1, queries)
    key_tokens: Tensor  # (rows, 1, keys)
    output_rows: Tensor  # (1, tokens)
    output_columns: Tensor  # (1, tokens)


class _PaddedGroup:
    """The sequences of one attention call.

    A short row is padded by repeating its last query and key. The mask hides those keys; those outputs are dropped.
    """

    def __init__(self, slices: list[SequenceSlice], device: torch.device) -> None:
        bounds = np.array([(seq_slice.offset, seq_slice.start, seq_slice.end) for seq_slice in slices])
        offsets, starts, ends = bounds.T[..., None]  # each (rows, 1)
        prefix_offsets = np.array([seq_slice.prefix.start if seq_slice.prefix else 0 for seq_slice in slices])[:, None]
        columns = np.arange((ends - starts).max())
        query_positions = np.minimum(starts + columns, ends - 1)
        key_positions = np.minimum(np.arange(ends.max()), ends - 1)
        key_tokens = np.where(key_positions < starts, prefix_offsets + key_positions, offsets + key_positions - starts)
        output_rows, output_columns = (columns < ends - starts).nonzero()
        self._query_tokens = to_device((offsets + query_positions - starts)[:, None], device)
        self._key_tokens = to_device(key_tokens[:, None], device)
        self._query_positions = to_device(query_positions, device)
        self._key_counts = to_device(ends, device)
        self._output_rows = to_device(output_rows, device)
        self._output_columns = to_device(output_columns, device)
        self._is_single_row = len(slices) == 1
        self._indices: dict[torch.device, _GatherIndices] = {}  # a large model's layers are on several GPUs
        self._masks: dict[tuple[int | None, torch.device], Tensor] = {}  # by window_size and device

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return (1, tokens, heads, head_size) for this group's tokens, given the whole packed batch."""
        if query.device not in self._indices:
            self._indices[query.device] = self._build_indices(query, key)
        indices = self._indices[query.device]
        query = query[indices.batch, indices.query_heads, indices.query_tokens]
        key = key[indices.batch, indices.kv_heads, indices.key_tokens]
        value = value[indices.batch, indices.kv_heads, indices.key_tokens]
        if self._is_single_row:
            output = attend(query, key, value, params)
        else:
            output = attend_masked(query, key, value, self._get_mask(query, params), params)
        return output[indices.output_rows, :, indices.output_columns]

    def _build_indices(self, query: Tensor, key: Tensor) -> _GatherIndices:
        """Return the gather indices for the head counts of `query` and `key`, on the device of `query`."""
        device = query.device
        heads = torch.arange(query.shape[1], device=device)[:, None]
        return _GatherIndices(
            batch=heads[:1],
            query_heads=heads,
            kv_heads=heads // (query.shape[1] // key.shape[1]),
            query_tokens=self._query_tokens.to(device),
            key_tokens=self._key_tokens.to(device),
            output_rows=self._output_rows.to(device)[None],
            output_columns=self._output_columns.to(device)[None],
        )

    def _get_mask(self, query: Tensor, params: AttentionParams) -> Tensor:
        """Return the cached additive mask for padding, causality, the sliding window and the position bias."""
        device = query.device
        if (params.window_size, device) not in self._masks:
            key_positions = torch.arange(self._key_tokens.shape[2], device=device)
            visible = (key_positions < self._key_counts.to(device))[:, None]
            if params.causal or params.window_size:
                relative_positions = self._query_positions.to(device)[..., None] - key_positions
                visible = visible & build_position_mask(relative_positions, params)
            mask = to_additive_mask(visible[:, None], query.dtype)
            if params.bias is not None:  # all of T5's layers share one bias
                mask = mask + params.bias[:, :, : query.shape[2], : len(key_positions)]
            self._masks[params.window_size, device] = mask
        return self._masks[params.window_size, device]
