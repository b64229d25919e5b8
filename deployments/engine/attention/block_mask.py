"""Attention for a small packed batch, as one call with a block-diagonal mask."""

from typing import Any

import torch
from torch import Tensor

from deployments.engine.attention.backend import AttentionParams
from deployments.engine.attention.kernels import attend_masked, build_position_mask, to_additive_mask


class BlockMaskAttention:
    """Attention with a block-diagonal mask. The mask is built from a tensor, so a CUDA graph can replay it."""

    def __init__(self, sequence_ids: Tensor) -> None:
        """`sequence_ids` holds, for each token, the id of its sequence."""
        token_indices = torch.arange(len(sequence_ids), device=sequence_ids.device)
        self._relative_positions = token_indices[:, None] - token_indices
        self._same_sequence = sequence_ids[:, None] == sequence_ids
        self._masks: dict[int | None, Tensor] = {}  # by window_size

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if params.window_size not in self._masks:
            visible = self._same_sequence & build_position_mask(self._relative_positions, params)
            self._masks[params.window_size] = to_additive_mask(visible, query.dtype)
        return attend_masked(query, key, value, self._masks[params.window_size], params).transpose(1, 2)
