"""Attention over the paged KV cache: one call per layer for each group of rows.

A row is one decoded token, or one chunk of a prompt. Each layer's cache is a tensor of (slots, head_size), where a
slot holds one head's key or value for one token.
"""

import warnings
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from deployments.engine.attention.backend import AttentionParams
from deployments.engine.attention.kernels import apply_softcap, attend_masked, build_position_mask, to_additive_mask

BLOCK_SIZE = 16  # tokens per block
ArrayT = TypeVar("ArrayT")


class BlockLayout(NamedTuple):
    """A block holds BLOCK_SIZE slots for each key head, and then BLOCK_SIZE slots for each value head."""

    num_heads: int
    num_kv_heads: int

    @property
    def slots_per_block(self) -> int:
        return 2 * self.num_kv_heads * BLOCK_SIZE

    def compute_slots(self, block_ids: Tensor, positions: Tensor) -> Tensor:
        """Return the slot of each token's first key head."""
        return block_ids * self.slots_per_block + positions % BLOCK_SIZE

    def build_head_offsets(self, device: torch.device) -> Tensor:
        """Return (2, num_kv_heads): the slot offset of each key head and each value head from the first key head."""
        return torch.arange(0, self.slots_per_block, BLOCK_SIZE, device=device).view(2, -1)


class AttentionGroup(NamedTuple, Generic[ArrayT]):
    """The rows of one attention call, padded to the same number of queries."""

    token_indices: ArrayT  # (rows, queries): indices into the packed batch; a short row repeats its last index
    block_tables: ArrayT  # (rows, blocks)
    unpad_indices: ArrayT  # (tokens,): each token's index in the flattened (rows, queries)


class _Kernel(Protocol):
    def __call__(self, query: Tensor, layer_cache: Tensor) -> Tensor:
        """Return (tokens, heads * head_size), given a query of (tokens, heads, head_size)."""


class PagedAttention:
    """Attention over the paged KV cache. No Python state depends on tensor values, so a CUDA graph can replay it."""

    def __init__(
        self,
        layer_caches: list[Tensor],
        layout: BlockLayout,
        positions: Tensor,
        block_ids: Tensor,
        groups: tuple[AttentionGroup[Tensor], ...],
        use_sparse_kernel: bool,
    ) -> None:
        """`positions` and `block_ids` have one value per token. The groups' tokens are consecutive in the batch."""
        self._layer_caches = layer_caches
        self._layout = layout
        self._positions = positions
        self._groups = groups
        self._use_sparse_kernel = use_sparse_kernel
        head_offsets = layout.build_head_offsets(block_ids.device).view(-1)
        self._slot_mapping = (layout.compute_slots(block_ids, positions)[:, None] + head_offsets).view(-1)
        self._group_sizes = [len(group.unpad_indices) for group in groups]
        self._kernels: dict[tuple[int | None, torch.device], list[_Kernel]] = {}  # by window_size and device

    def attend(self, layer_index: int, query: Tensor, key_value: Tensor, params: AttentionParams) -> Tensor:
        """Write `key_value` to the layer's cache, and return the attention output, (tokens, heads * head_size)."""
        layer_cache = self._layer_caches[layer_index]
        kernels = self._kernels.get((params.window_size, layer_cache.device))
        if not kernels:
            kernels = [self._build_kernel(group, params, layer_cache) for group in self._groups]
            self._kernels[params.window_size, layer_cache.device] = kernels
        layer_cache.index_copy_(0, self._slot_mapping.to(layer_cache.device), key_value.flatten(0, 1))
        if len(kernels) == 1:
            return kernels[0](query, layer_cache)
        queries = query.split(self._group_sizes)
        return torch.cat([kernel(chunk, layer_cache) for kernel, chunk in zip(kernels, queries, strict=True)])

    def _build_kernel(self, group: AttentionGroup[Tensor], params: AttentionParams, layer_cache: Tensor) -> _Kernel:
        """Return the group's attention function, with its mask and key slots precomputed.

        All layers with the same window size and device share it.
        """
        device = layer_cache.device
        group = AttentionGroup(*(array.to(device) for array in group))
        query_positions = self._positions.to(device)[group.token_indices]  # (rows, queries)
        query_count = query_positions.shape[1]
        context_length = group.block_tables.shape[1] * BLOCK_SIZE
        window_size = params.window_size or context_length
        key_count = min(context_length, window_size + query_count)
        key_positions = torch.arange(key_count, device=device)[None]
        if key_count < context_length:  # skip the keys before each row's window
            key_positions = key_positions + (query_positions[:, :1] + 1 - window_size).clamp_min(0)
        visible = build_position_mask(query_positions[:, :, None] - key_positions[:, None], params)
        mask = to_additive_mask(visible, layer_cache.dtype)
        # Pad each row with its last key. An unwritten slot may hold a NaN, which an additive mask would not hide.
        key_positions = key_positions.minimum(query_positions[:, -1:])
        block_ids = group.block_tables.gather(1, key_positions // BLOCK_SIZE)
        slots = self._layout.compute_slots(block_ids, key_positions)  # (rows, keys)
        if self._use_sparse_kernel and query_count == 1:
            return _SparseKernel(self._layout, slots, mask, params, len(layer_cache))
        return _GatherKernel(self._layout, slots, mask, params, group)


class _GatherKernel:
    """Copies the rows' keys and values into one padded batch, for one masked attention call."""

    def __init__(
        self, layout: BlockLayout, slots: Tensor, mask: Tensor, params: AttentionParams, group: AttentionGroup[Tensor]
    ) -> None:
        self._mask = mask[:, None]
        self._params = params
        self._slots = layout.build_head_offsets(slots.device)[:, None, :, None] + slots[:, None]
        self._pad_indices = (group.token_indices - group.token_indices[0, 0]).view(-1)
        self._unpad_indices = group.unpad_indices

    def __call__(self, query: Tensor, layer_cache: Tensor) -> Tensor:
        key, value = torch.embedding(layer_cache, self._slots)  # each (rows, num_kv_heads, keys, head_size)
        row_count, num_kv_heads, _, head_size = key.shape
        if row_count == len(query):  # one query per row: treat a GQA group's heads as queries of their KV head
            grouped_query = query.view(row_count, num_kv_heads, -1, head_size)
            return attend_masked(grouped_query, key, value, self._mask, self._params).reshape(row_count, -1)
        padded_query = query.index_select(0, self._pad_indices).unflatten(0, (row_count, -1)).transpose(1, 2)
        output = attend_masked(padded_query, key, value, self._mask, self._params).transpose(1, 2)
        return output.reshape(len(self._pad_indices), -1).index_select(0, self._unpad_indices)


class _SparseKernel:
    """Decode attention for a CPU, where copying the keys and values would take as long as the attention itself.

    It reads the cache in place: the scores are a sampled matrix product, and the weighted sum is an embedding bag.
    """

    def __init__(
        self, layout: BlockLayout, slots: Tensor, mask: Tensor, params: AttentionParams, slot_count: int
    ) -> None:
        row_count, key_count = slots.shape
        self._mask = mask
        self._params = params
        self._scores_shape = (row_count, layout.num_heads, -1)
        group_size = layout.num_heads // layout.num_kv_heads
        head_offsets = layout.build_head_offsets(slots.device).repeat_interleave(group_size, 1)
        key_slots, self._value_slots = (head_offsets[:, None, :, None].int() + slots[:, None].int()).flatten(1)
        self._row_offsets = torch.arange(0, len(key_slots) + 1, key_count, dtype=torch.int32)
        shape = (row_count * layout.num_heads, slot_count)
        with warnings.catch_warnings(action="ignore"):  # torch warns that sparse tensors are in beta
            self._sparsity_pattern = torch.sparse_csr_tensor(
                self._row_offsets, key_slots, torch.zeros(len(key_slots)), shape, check_invariants=False
            )

    def __call__(self, query: Tensor, layer_cache: Tensor) -> Tensor:
        sparse_scores = torch.sparse.sampled_addmm(
            self._sparsity_pattern, query.flatten(0, 1), layer_cache.T, alpha=self._params.scale
        )
        scores = apply_softcap(sparse_scores.values().view(self._scores_shape), self._params.softcap)
        weights = scores.add_(self._mask).softmax(2).view(-1)
        # The last two arguments are `per_sample_weights` and `include_last_offset`. Mode 0 is a sum.
        outputs = torch.embedding_bag(layer_cache, self._value_slots, self._row_offsets, False, 0, False, weights, True)
        return outputs[0].view(self._scores_shape[0], -1)
