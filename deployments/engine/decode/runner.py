"""Builds the inputs of a scheduled batch, and runs its forward pass."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.engine.attention.grouping import CPU_PADDING_TOLERANCE, GPU_PADDING_TOLERANCE, group_rows
from deployments.engine.attention.paged import BLOCK_SIZE, AttentionGroup, PagedAttention
from deployments.engine.cuda_graph import CudaGraphs, round_up_to_bucket
from deployments.engine.decode.batch import DecodeBatch, Shape, pack_batch, unpack_batch
from deployments.engine.decode.cache.kv_cache import KvCache
from deployments.engine.decode.mc_dropout import McDropout
from deployments.engine.decode.scheduler import MAX_DECODE_TOKENS, ScheduledBatch
from deployments.engine.decode.sequence import Sequence
from deployments.engine.device import Device, to_device
from deployments.engine.networks.llama import LlamaLike

_MAX_GATHERED_BYTES = 1 << 28  # bounds the keys and values that one attention call copies
_MIN_GRAPH_BLOCKS = 16  # the smallest block table width that a CUDA graph is captured for


class _Row(NamedTuple):
    """The tokens `start` to `end` of a sequence, as one row of an attention call."""

    seq: Sequence
    start: int
    end: int


class ModelRunner:
    def __init__(self, model: LlamaLike, cache: KvCache, dropout_rate: float, device: Device) -> None:
        self._model = model
        self._cache = cache
        self.dropout = McDropout(model, dropout_rate)
        self._graphs = CudaGraphs(model) if device.cuda_graphs else None
        self._padding_tolerance = GPU_PADDING_TOLERANCE if device.padded_attention else CPU_PADDING_TOLERANCE
        self._use_sparse_kernel = not (device.padded_attention or self._graphs) and model.dtype == torch.float32
        self._max_keys = _MAX_GATHERED_BYTES // cache.layer_bytes_per_token

    def split_batch(self, scheduled: ScheduledBatch) -> list[ScheduledBatch]:
        """Split `scheduled` into one batch for each forward pass: a single batch, unless CUDA graphs are enabled.

        With graphs, decode tokens form batches of at most `_max_keys` padded keys, and prefills form a last batch.
        """
        if not self._graphs:
            return [scheduled]
        decodes = [(seq, num_tokens) for seq, num_tokens in scheduled if _is_decode(seq, num_tokens)]
        prefills = [(seq, num_tokens) for seq, num_tokens in scheduled if not _is_decode(seq, num_tokens)]
        batches: list[ScheduledBatch] = []
        row_count = max_length = 0  # of the last batch
        for seq, num_tokens in sorted(decodes, key=lambda item: -len(item[0])):
            row_count += num_tokens
            if not batches or round_up_to_bucket(row_count) * round_up_to_bucket(max_length) > self._max_keys:
                batches.append([])
                row_count = num_tokens
                max_length = len(seq)
            batches[-1].append((seq, num_tokens))
        return [*batches, prefills] if prefills else batches

    def compute_logits(self, scheduled: ScheduledBatch) -> Tensor:
        """Run one forward pass. Return the logits of each sequence's last `count_logits` tokens, concatenated."""
        graphs = self._graphs if all(_is_decode(seq, num_tokens) for seq, num_tokens in scheduled) else None
        decode_rows, prefill_rows = _build_rows(scheduled)
        row_groups = [decode_rows] if graphs else self._group_rows(decode_rows, prefill_rows)
        batch = self._build_batch(scheduled, row_groups)
        num_logits = sum(seq.count_logits(num_tokens) for seq, num_tokens in scheduled)
        if graphs:
            batch = self._pad_for_graph(batch)
        buffer, shapes = pack_batch(batch)
        has_dropout = any(self.dropout.is_enabled(seq) for seq, _ in scheduled)
        forward = partial(self._forward, shapes, has_dropout)
        if graphs:
            logits = graphs.run(forward, buffer, variant=(shapes, has_dropout))
        else:
            logits = forward(to_device(buffer, self._model.device))
        return logits[:num_logits]

    def _group_rows(self, decode_rows: list[_Row], prefill_rows: list[_Row]) -> list[list[_Row]]:
        """Return the rows of each attention call. Decode rows and prefill rows never share a call."""
        # A prefill copies each KV head once for each query head of its GQA group.
        max_prefill_keys = self._max_keys // (self._model.num_heads // self._model.num_kv_heads)
        row_groups = []
        for rows, max_keys in [(decode_rows, self._max_keys), (prefill_rows, max_prefill_keys)]:
            row_sizes = [(row.end - row.start, row.end) for row in rows]
            for indices in group_rows(row_sizes, self._padding_tolerance, max_keys):
                row_groups.append([rows[index] for index in indices])
        return row_groups

    def _build_batch(self, scheduled: ScheduledBatch, row_groups: list[list[_Row]]) -> DecodeBatch[np.ndarray]:
        """Pack the tokens in the order of `row_groups`. `logits_indices` restores the order of `scheduled`."""
        rows = [row for group in row_groups for row in group]
        tokens = [(row.seq, position) for row in rows for position in range(row.start, row.end)]
        token_indices = {token: index for index, token in enumerate(tokens)}
        logits_indices = []
        for seq, num_tokens in scheduled:
            end = seq.num_computed_tokens + num_tokens
            for position in range(end - seq.count_logits(num_tokens), end):
                logits_indices.append(token_indices[seq, position])
        input_ids = []
        for row in rows:
            input_ids += row.seq.get_token_ids(row.start, row.end - row.start)
        return DecodeBatch(
            input_ids=np.array(input_ids),
            positions=np.array([position for _, position in tokens]),
            block_ids=np.array([seq.block_table[position // BLOCK_SIZE] for seq, position in tokens]),
            dropout_mask_ids=np.array([self.dropout.get_mask_id(seq, position) for seq, position in tokens]),
            logits_indices=np.array(logits_indices or [0]),  # the model's last layers need at least one row
            groups=_build_attention_groups(row_groups),
        )

    def _pad_for_graph(self, batch: DecodeBatch[np.ndarray]) -> DecodeBatch[np.ndarray]:
        """Pad the row count and block table width to powers of two. A padding row is one token in the padding block."""
        [group] = batch.groups
        row_count, block_count = group.block_tables.shape
        padded_row_count = round_up_to_bucket(row_count)
        padded_block_count = round_up_to_bucket(block_count, _MIN_GRAPH_BLOCKS)
        padding_block_id = self._cache.padding_block_id
        block_tables = np.full((padded_row_count, padded_block_count), padding_block_id)
        block_tables[:row_count, :block_count] = group.block_tables
        token_indices = np.arange(padded_row_count)
        return DecodeBatch(
            input_ids=_pad_array(batch.input_ids, padded_row_count),
            positions=_pad_array(batch.positions, padded_row_count),
            block_ids=_pad_array(batch.block_ids, padded_row_count, padding_block_id),
            dropout_mask_ids=_pad_array(batch.dropout_mask_ids, padded_row_count),
            logits_indices=_pad_array(batch.logits_indices, padded_row_count),
            groups=(AttentionGroup(token_indices[:, None], block_tables, unpad_indices=token_indices),),
        )

    def _forward(self, shapes: DecodeBatch[Shape], has_dropout: bool, buffer: Tensor) -> Tensor:
        """Run the model on a buffer from `pack_batch`. This is the function that a CUDA graph captures."""
        batch = unpack_batch(buffer, shapes)
        attention = PagedAttention(
            self._cache.layer_caches,
            self._cache.layout,
            batch.positions,
            batch.block_ids,
            batch.groups,
            self._use_sparse_kernel,
        )
        dropout = partial(self.dropout.apply, batch.dropout_mask_ids) if has_dropout else None
        return self._model(batch.input_ids, batch.positions, batch.logits_indices, attention, dropout)


def _is_decode(seq: Sequence, num_tokens: int) -> bool:
    """Return whether `num_tokens` scheduled tokens of `seq` run as decode rows, and not as a prefill chunk."""
    return num_tokens == 1 or (num_tokens <= MAX_DECODE_TOKENS and bool(seq.output_ids))


def _build_rows(scheduled: ScheduledBatch) -> tuple[list[_Row], list[_Row]]:
    """Return the decode rows, one for each token, and the prefill rows, one for each chunk."""
    decode_rows: list[_Row] = []
    prefill_rows: list[_Row] = []
    for seq, num_tokens in scheduled:
        start = seq.num_computed_tokens
        if _is_decode(seq, num_tokens):
            decode_rows += [_Row(seq, position, position + 1) for position in range(start, start + num_tokens)]
        else:
            prefill_rows.append(_Row(seq, start, start + num_tokens))
    return decode_rows, prefill_rows


def _build_attention_groups(row_groups: list[list[_Row]]) -> tuple[AttentionGroup[np.ndarray], ...]:
    """Return each group's index arrays, for a batch that holds the groups' tokens consecutively."""
    groups = []
    group_offset = 0
    for rows in row_groups:
        query_counts = np.array([row.end - row.start for row in rows])[:, None]
        row_offsets = group_offset + query_counts.cumsum(0) - query_counts
        columns = np.arange(query_counts.max())
        block_count = -(-max(row.end for row in rows) // BLOCK_SIZE)  # ceiling division
        group = AttentionGroup(
            token_indices=row_offsets + np.minimum(columns, query_counts - 1),
            block_tables=np.array([(row.seq.block_table + [0] * block_count)[:block_count] for row in rows]),
            unpad_indices=np.flatnonzero(columns < query_counts),
        )
        groups.append(group)
        group_offset += query_counts.sum()
    return tuple(groups)


def _pad_array(array: np.ndarray, length: int, fill_value: int = 0) -> np.ndarray:
    return np.concatenate((array, np.full(length - len(array), fill_value)))
