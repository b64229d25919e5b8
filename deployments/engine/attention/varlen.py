"""Attention for a packed batch as one variable-length FlashAttention call, for half precision on a GPU."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from deployments.engine.attention.backend import AttentionParams
from deployments.engine.attention.kernels import repeat_kv
from deployments.engine.attention.packed import PackedAttention
from deployments.engine.attention.shared_prefix import SharedPrefixAttention
from deployments.engine.device import to_device


class VarlenAttention:
    def __init__(self, backend: PackedAttention | SharedPrefixAttention, device: torch.device) -> None:
        self._fallback = backend
        key_indices = [np.r_[seq_slice.prefix or slice(0), seq_slice.span] for seq_slice in backend.slices]
        query_lengths = [seq_slice.length for seq_slice in backend.slices]
        key_lengths = list(map(len, key_indices))
        self._cu_seqlens_q = _build_cu_seqlens(query_lengths, device)
        self._cu_seqlens_k = _build_cu_seqlens(key_lengths, device)
        self._max_seqlen_q = max(query_lengths)
        self._max_seqlen_k = max(key_lengths)
        # The kernel requires each sequence's keys to be contiguous, so those of a shared prefix are repeated.
        self._key_indices = to_device(np.concatenate(key_indices), device) if query_lengths != key_lengths else None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if params.softcap:  # the kernel has no soft cap
            return self._fallback.attend(module, query, key, value, params)
        q, k, v = (repeat_kv(query, x)[0].transpose(0, 1) for x in (query, key, value))  # (tokens, heads, head_size)
        if self._key_indices is not None:
            k = k[self._key_indices]
            v = v[self._key_indices]
        left_window = params.window_size - 1 if params.window_size else -1  # -1 is unlimited
        right_window = 0 if params.causal else left_window
        # With fewer queries than keys, the kernel aligns the last query with the last key.
        output: Any = varlen_attn(
            q,
            k,
            v,
            self._cu_seqlens_q,
            self._cu_seqlens_k,
            self._max_seqlen_q,
            self._max_seqlen_k,
            scale=params.scale,
            window_size=(left_window, right_window),
        )
        return output[None]


def _build_cu_seqlens(lengths: list[int], device: torch.device) -> Tensor:
    """Return the cumulative sums of `lengths`, starting from 0, as FlashAttention takes them."""
    return to_device(np.array([0, *accumulate(lengths)], np.int32), device)
