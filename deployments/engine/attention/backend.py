"""The attention function that is registered with transformers. It dispatches each call to the batch's backend.

A batch is packed: its sequences are concatenated into one row, with no padding. transformers passes no mask to a
registered function, so the backends apply causal masking, sliding windows and soft caps themselves.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

from deployments.config.suitability import DECODERS

ATTN_IMPLEMENTATION = "appellate"
# The tests compare each of these with plain transformers. Any other architecture runs padded batches.
BERT_LIKE = {"bert", "roberta", "xlm-roberta"}
ARCHITECTURES = BERT_LIKE | DECODERS | {"distilbert", "modernbert", "t5"}


@dataclass(slots=True)
class AttentionParams:
    """One layer's attention hyperparameters."""

    scale: float
    causal: bool
    window_size: int | None = None
    softcap: float | None = None
    bias: Tensor | None = None  # (1, heads, max_length, max_length)


class AttentionBackend(Protocol):
    """Computes attention within each sequence of a packed batch."""

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return (1, tokens, heads, head_size), given three tensors of (1, heads, tokens, head_size)."""


def register_attention() -> str:
    """Register the attention function with transformers, and return its `attn_implementation` name."""
    AttentionInterface.register(ATTN_IMPLEMENTATION, _dispatch_attention)
    return ATTN_IMPLEMENTATION


def supports_packed_positions(model: Any) -> bool:
    """Return whether `model` runs packed batches with `position_ids`. T5 runs packed, but uses a position bias."""
    return model.config._attn_implementation == ATTN_IMPLEMENTATION and model.config.model_type != "t5"


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    backend: AttentionBackend,
    scaling: float,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Adapt transformers' attention interface to `backend.attend`. No attention weights are returned."""
    causal = module.is_causal if is_causal is None else is_causal
    params = AttentionParams(scaling, causal, sliding_window, softcap, position_bias)
    return backend.attend(module, query, key, value, params), None
