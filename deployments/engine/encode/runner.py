"""Builds a batch's input tensors and runs its forward pass: packed if the architecture allows, and otherwise padded."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from deployments.common.errors import SetupError
from deployments.config.suitability import DECODERS
from deployments.engine.attention.backend import ATTN_IMPLEMENTATION, AttentionBackend, supports_packed_positions
from deployments.engine.attention.block_mask import BlockMaskAttention
from deployments.engine.attention.packed import PackedAttention, SequenceSlice
from deployments.engine.attention.padded import PaddedAttention
from deployments.engine.attention.shared_prefix import SharedPrefixAttention
from deployments.engine.attention.varlen import VarlenAttention
from deployments.engine.cuda_graph import CudaGraphs, round_up_to_bucket
from deployments.engine.device import Device, to_device
from deployments.engine.layers.patch import supports_cpu_layers
from deployments.engine.loader import get_position_offset
from deployments.engine.tokenizer import TokenizedInput

# The maximum fraction of a padded batch's tokens that may be padding.
_MAX_CPU_PADDING = 0.1
_MAX_GPU_PADDING = 0.6
_MIN_GRAPH_TOKENS = 16
_MAX_GRAPH_TOKENS = 512  # above this, kernel time exceeds launch time, so a CUDA graph gains nothing


class BatchLayout(NamedTuple):
    """The sequences of one forward pass, and the offset of each among its flattened tokens."""

    sequences: list[TokenizedInput]
    starts: list[int]

    @property
    def last_token_indices(self) -> list[int]:
        return [start + len(sequence) - 1 for start, sequence in zip(self.starts, self.sequences, strict=True)]


class NetworkInputs(NamedTuple):
    """The on-device inputs of one forward pass."""

    kwargs: dict[str, Any]  # for the network's `forward`
    starts: Tensor  # each sequence's offset; padded with zeros under a CUDA graph


class _InputTable(NamedTuple):
    """The rows of one (5, tokens) integer array, so that a batch reaches the device in a single copy."""

    input_ids: Any
    position_ids: Any
    token_type_ids: Any
    sequence_numbers: Any  # from 1; 0 marks padding
    starts: Any  # each sequence's offset, followed by zeros


class EncodeRunner:
    def __init__(
        self, model: PreTrainedModel, device: Device, *, last_token_only: bool = False, batch_invariant: bool = False
    ) -> None:
        """With `batch_invariant`, each sequence gets the same attention calls as in a batch of one."""
        self._batch_invariant = batch_invariant
        self._torch_device = model.device
        self._is_packed = model.config._attn_implementation == ATTN_IMPLEMENTATION
        self.shares_prefixes = last_token_only and model.config.model_type in DECODERS and not batch_invariant
        self._accepts_position_ids = supports_packed_positions(model)
        self._use_varlen = device.varlen_attention
        self._use_padded_attention = device.padded_attention
        if (self._use_varlen or device.cuda_graphs) and not self._accepts_position_ids:
            option = "varlen_attention" if self._use_varlen else "cuda_graphs"
            raise SetupError(f"{option} does not apply to this use of {model.config.model_type}")
        self._graphs = CudaGraphs(model) if device.cuda_graphs else None
        needs_exact_size = self._use_varlen or self._use_padded_attention or getattr(model, "is_loaded_in_8bit", False)
        self._rounds_token_count = supports_cpu_layers(model) and not needs_exact_size
        self._position_offset = get_position_offset(model)
        self._pad_token_id = getattr(model.config, "pad_token_id", None) or 0
        # LongRoPE selects its frequencies by the longest sequence of a batch, so its sequences cannot be batched.
        rope_parameters = getattr(model.config, "rope_parameters", None) or {}
        self._unbatched = rope_parameters.get("rope_type") == "longrope"

    def run_batch(
        self, batch: list[TokenizedInput], forward: Callable[[NetworkInputs], Tensor]
    ) -> Iterator[tuple[BatchLayout, Tensor]]:
        """Yield the layout and the output of each forward pass of `batch`, with a CUDA graph if one applies.

        A graph replays the `forward` that it captured, so every call on one runner must pass the same function.
        """
        if self._graphs and sum(map(len, batch)) <= _MAX_GRAPH_TOKENS:
            yield self._replay_graph(batch, forward, self._graphs)
            return
        for layout, inputs in self.prepare_inputs(batch):
            yield layout, forward(inputs)

    def prepare_inputs(self, batch: list[TokenizedInput]) -> Iterator[tuple[BatchLayout, NetworkInputs]]:
        """Yield the layout and the inputs of each eager forward pass, in order. `batch` is sorted by length."""
        if self._unbatched:
            groups = [[sequence] for sequence in batch]
        elif self._is_packed:
            groups = [batch]
        else:
            groups = _group_by_length(batch, _MAX_GPU_PADDING if self._use_padded_attention else _MAX_CPU_PADDING)
        return map(self._prepare_packed_inputs if self._is_packed else self._prepare_padded_inputs, groups)

    def _prepare_packed_inputs(self, batch: list[TokenizedInput]) -> tuple[BatchLayout, NetworkInputs]:
        """Concatenate the sequences into one row, with an attention backend that keeps them separate."""
        packed = SharedPrefixAttention(batch) if self.shares_prefixes else PackedAttention(batch, self._batch_invariant)
        token_count = _round_up_token_count(packed.end) if self._rounds_token_count else packed.end
        host_table = self._build_input_table(packed.slices, packed.starts, token_count)
        table = _InputTable(*to_device(host_table, self._torch_device))
        attention: AttentionBackend = packed
        if self._use_varlen:
            attention = VarlenAttention(packed, self._torch_device)
        elif self._use_padded_attention and len(batch) > 1:
            attention = PaddedAttention(packed, self._torch_device)
        kwargs = self._build_kwargs(table, batch, row_count=1)
        kwargs["backend"] = attention
        return BatchLayout(batch, packed.starts), NetworkInputs(kwargs, table.starts[: len(batch)])

    def _prepare_padded_inputs(self, batch: list[TokenizedInput]) -> tuple[BatchLayout, NetworkInputs]:
        """Give each sequence its own row, right-padded to the longest, with an attention mask."""
        row_length = len(batch[-1])
        starts = [row * row_length for row in range(len(batch))]
        slices = [
            SequenceSlice(start, sequence, 0, len(sequence)) for start, sequence in zip(starts, batch, strict=True)
        ]
        host_table = self._build_input_table(slices, starts, len(batch) * row_length)
        table = _InputTable(*to_device(host_table, self._torch_device))
        kwargs = self._build_kwargs(table, batch, row_count=len(batch))
        # `sequence_numbers` is 0 for padding and positive elsewhere, so its sign is the mask.
        kwargs["attention_mask"] = table.sequence_numbers.view(-1, row_length).sign()
        return BatchLayout(batch, starts), NetworkInputs(kwargs, table.starts[: len(batch)])

    def _replay_graph(
        self, batch: list[TokenizedInput], forward: Callable[[NetworkInputs], Tensor], graphs: CudaGraphs
    ) -> tuple[BatchLayout, Tensor]:
        """Pack the batch to a bucket size, and run `forward` through the CUDA graph of that size."""

        def run_forward(device_table: Tensor) -> Tensor:
            table = _InputTable(*device_table)
            kwargs = self._build_kwargs(table, batch, row_count=1)
            kwargs["backend"] = BlockMaskAttention(table.sequence_numbers)
            return forward(NetworkInputs(kwargs, table.starts))

        packed = PackedAttention(batch)
        token_count = round_up_to_bucket(packed.end, _MIN_GRAPH_TOKENS)
        host_table = self._build_input_table(packed.slices, packed.starts, token_count)
        return BatchLayout(batch, packed.starts), graphs.run(run_forward, host_table)

    def _build_input_table(self, slices: list[SequenceSlice], starts: list[int], token_count: int) -> np.ndarray:
        """Return the (5, token_count) host array whose rows are the fields of `_InputTable`."""
        array = np.zeros((len(_InputTable._fields), token_count), dtype=np.int64)
        table = _InputTable(*array)
        table.input_ids[:] = self._pad_token_id
        table.starts[: len(starts)] = starts
        for sequence_number, piece in enumerate(slices, 1):
            span = piece.span
            table.input_ids[span] = piece.sequence.ids[piece.start : piece.end]
            table.sequence_numbers[span] = sequence_number
            if piece.sequence.token_type_ids:
                table.token_type_ids[span] = piece.sequence.token_type_ids[piece.start : piece.end]
            if self._position_offset:  # RoBERTa's positions skip padding tokens, even inside the text
                is_counted = table.input_ids[span] != self._pad_token_id
                table.position_ids[span] = is_counted.cumsum() * is_counted + self._position_offset - 1
            else:
                table.position_ids[span] = np.arange(piece.start, piece.end)
        return array

    def _build_kwargs(self, table: _InputTable, batch: list[TokenizedInput], row_count: int) -> dict[str, Any]:
        """Return the id tensors that the network accepts, each reshaped to `row_count` rows."""
        kwargs = {"input_ids": table.input_ids.view(row_count, -1)}
        if self._accepts_position_ids:
            kwargs["position_ids"] = table.position_ids.view(row_count, -1)
        if batch[0].token_type_ids:
            kwargs["token_type_ids"] = table.token_type_ids.view(row_count, -1)
        return kwargs


def _round_up_token_count(token_count: int) -> int:
    """Round up to one of few sizes, because oneDNN compiles a kernel for each distinct token count."""
    if token_count <= 32:
        return token_count
    if token_count <= 64:
        multiple = 4
    elif token_count <= 1024:
        multiple = 16
    else:
        multiple = 64
    return (token_count + multiple - 1) // multiple * multiple


def _group_by_length(batch: list[TokenizedInput], max_padding: float) -> list[list[TokenizedInput]]:
    """Split a length-sorted batch into groups whose fraction of padding is at most `max_padding`."""
    groups: list[list[TokenizedInput]] = [[]]
    group_token_count = 0
    for sequence in batch:
        if group_token_count + len(sequence) < (1 - max_padding) * len(sequence) * (len(groups[-1]) + 1):
            groups.append([])
            group_token_count = 0
        groups[-1].append(sequence)
        group_token_count += len(sequence)
    return groups
