"""Attention for one sequence, or for several of equal length. The backends are built from these functions."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.attention.backend import AttentionParams

_MAX_UNFUSED_KEYS = 256  # up to this many keys, two matrix products are faster than the CPU's fused kernel
_QUERY_CHUNK_SIZE = 1024  # bounds the memory of a mask or a score matrix


def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Compute attention with the fastest kernel that supports `params`. Tensors are (batch, heads, length, head_size).

    If there are fewer queries than keys, the queries are the last positions.
    """
    query_count = query.shape[2]
    key_count = key.shape[2]
    is_windowed = params.window_size and params.window_size < key_count
    bias = None if params.bias is None else params.bias[:, :, :query_count, :key_count]
    if not is_windowed and not params.softcap:
        if not params.causal and _is_unfused_faster(query, key):
            return _attend_unfused(query, key, value, params.scale, bias)
        if not params.causal or query_count in (1, key_count):
            # In float32, only CUDA's quadratic-memory kernel supports GQA.
            if query.is_cuda and query.dtype == torch.float32:
                key = repeat_kv(query, key)
                value = repeat_kv(query, value)
            is_causal = params.causal and query_count > 1
            return scaled_dot_product_attention(
                query, key, value, bias, is_causal=is_causal, scale=params.scale, enable_gqa=True
            )
    outputs = []
    for start in range(0, query_count, _QUERY_CHUNK_SIZE):
        chunk = query[:, :, start : start + _QUERY_CHUNK_SIZE]
        outputs.append(_attend_chunk(chunk, key, value, key_count - query_count + start, params))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)


def _is_unfused_faster(query: Tensor, key: Tensor) -> bool:
    """Return whether `_attend_unfused` supports these tensors and is faster on them than the fused kernel."""
    has_equal_heads = query.shape[1] == key.shape[1]
    return key.shape[2] <= _MAX_UNFUSED_KEYS and query.is_cpu and query.dtype == torch.float32 and has_equal_heads


def _attend_unfused(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    """Compute unmasked attention as two matrix products and a softmax."""
    scores = (query * scale) @ key.mT
    if bias is not None:
        scores.add_(bias)
    return scores.softmax(-1) @ value


def _attend_chunk(query: Tensor, key: Tensor, value: Tensor, query_start: int, params: AttentionParams) -> Tensor:
    """Compute masked attention for the queries from position `query_start`, over the keys within their window."""
    key_count = key.shape[2]
    window_size = params.window_size or key_count
    query_end = query_start + query.shape[2]
    key_start = max(query_start - window_size + 1, 0)
    key_end = query_end if params.causal else min(query_end + window_size, key_count)
    query_positions = torch.arange(query_start, query_end, device=query.device)
    key_positions = torch.arange(key_start, key_end, device=query.device)
    mask = to_additive_mask(build_position_mask(query_positions[:, None] - key_positions, params), query.dtype)
    return attend_masked(query, key[:, :, key_start:key_end], value[:, :, key_start:key_end], mask, params)


def build_position_mask(relative_positions: Tensor, params: AttentionParams) -> Tensor:
    """Return the boolean causal and sliding-window mask. `relative_positions` is query position minus key position."""
    if params.window_size:
        visible = relative_positions.abs() < params.window_size
    else:
        visible = torch.ones_like(relative_positions, dtype=torch.bool)
    return visible & (relative_positions >= 0) if params.causal else visible


def to_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `visible` and -inf elsewhere. Given a boolean mask, the kernels would convert it on each call."""
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)


def attend_masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """Compute attention with the additive `mask`. Of `params`, only `scale` and `softcap` are applied."""
    key = repeat_kv(query, key)
    value = repeat_kv(query, value)
    if not params.softcap:
        return scaled_dot_product_attention(query, key, value, mask, scale=params.scale)
    scores = apply_softcap(query @ key.mT * params.scale, params.softcap)
    return scores.add_(mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def apply_softcap(scores: Tensor, softcap: float | None) -> Tensor:
    """Compute `softcap * tanh(scores / softcap)` in place. With no `softcap`, return `scores` unchanged."""
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


def repeat_kv(query: Tensor, key_or_value: Tensor) -> Tensor:
    """Repeat each KV head for its GQA group, so that the result has as many heads as `query`."""
    group_size = query.shape[1] // key_or_value.shape[1]
    return key_or_value if group_size == 1 else key_or_value.repeat_interleave(group_size, dim=1)
