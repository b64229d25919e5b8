"""Patches that let T5 encode a packed batch, and that speed up a decoder pass over a few tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deployments.engine.attention.padded import PaddedAttention


class ShortSelfAttention(nn.Module):
    """The decoder's self-attention over a few tokens. A single token attends only to itself, so it needs no Q or K."""

    def __init__(self, hf_attention: Any, relative_bias: nn.Embedding) -> None:
        super().__init__()
        # Named `q` and `k`, these would be fused with `v` by `patch_layers`, and so computed for a single token too.
        self.query_proj = hf_attention.q
        self.key_proj = hf_attention.k
        self.v = hf_attention.v
        self.o = hf_attention.o
        self.relative_bias = relative_bias
        self._num_heads = hf_attention.n_heads
        self._compute_buckets = partial(
            type(hf_attention)._relative_position_bucket,
            bidirectional=False,
            num_buckets=hf_attention.relative_attention_num_buckets,
            max_distance=hf_attention.relative_attention_max_distance,
        )

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None, None]:
        """Return the attention output, and None for transformers' position bias and attention weights."""
        if hidden_states.shape[1] == 1:
            return self.o(self.v(hidden_states)), None, None
        query, key, value = (
            projection(hidden_states).unflatten(2, (self._num_heads, -1)).transpose(1, 2)
            for projection in (self.query_proj, self.key_proj, self.v)
        )
        positions = torch.arange(hidden_states.shape[1], device=self.relative_bias.weight.device)
        relative_positions = positions - positions[:, None]  # key position minus query position, as T5 defines it
        bias = self.relative_bias(self._compute_buckets(relative_positions)).permute(2, 0, 1)
        bias = bias.masked_fill(relative_positions > 0, -torch.inf)
        attention_output = nn.functional.scaled_dot_product_attention(query, key, value, bias.to(query), scale=1)
        return self.o(attention_output.transpose(1, 2).flatten(2)), None, None


class FewQueryCrossAttention(nn.Module):
    """Cross-attention for a few queries, with weight absorption.

    The K weights are applied to the queries and the V weights to the output, so the encoder's states are not projected.
    """

    def __init__(self, hf_attention: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.q = hf_attention.q
        self.o = hf_attention.o
        self.key_weight = _split_weight_by_head(hf_attention.k, hf_attention.n_heads, dtype)
        self.value_weight = _split_weight_by_head(hf_attention.v, hf_attention.n_heads, dtype)

    def forward(
        self, hidden_states: Tensor, *, key_value_states: Tensor, backend: Any, **_: Any
    ) -> tuple[Tensor, None, None]:
        """Attend to each sequence's span of the packed `key_value_states`. The two Nones fill transformers' tuple."""
        num_heads, head_size, hidden_size = self.key_weight.shape
        num_seqs, num_steps = hidden_states.shape[:2]
        query = self.q(hidden_states).reshape(-1, num_heads, head_size)  # (sequences * steps, heads, head_size)
        query = torch.bmm(query.transpose(0, 1), self.key_weight).transpose(0, 1).reshape(num_seqs, -1, hidden_size)
        encoder_states = key_value_states[0, : backend.end]
        if isinstance(backend, PaddedAttention):
            mask = backend.get_sequence_mask(query.dtype).to(query.device)
            context = (query @ encoder_states.T).add_(mask).softmax(-1) @ encoder_states
        else:
            pairs = zip(query, encoder_states.split(backend.lengths), strict=True)
            context = torch.stack([(seq_query @ states.T).softmax(-1) @ states for seq_query, states in pairs])
        context = context.view(-1, num_heads, hidden_size).transpose(0, 1)
        attention_output = torch.bmm(context, self.value_weight.mT)  # (heads, sequences * steps, head_size)
        return self.o(attention_output.transpose(0, 1).reshape(num_seqs, num_steps, -1)), None, None


def patch_t5(model: Any, one_step: bool) -> None:
    """Patch the encoder for packed batches. With `one_step`, also patch the decoder for a pass over a few tokens.

    Otherwise the decoder keeps transformers' eager attention, over padded batches of whole targets.
    """
    model.encoder.block[0].layer[0].SelfAttention.register_forward_pre_hook(_add_position_bias, with_kwargs=True)
    if not hasattr(model, "decoder"):
        return
    if not one_step:
        model.decoder.config._attn_implementation = "eager"
        return
    relative_bias = model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias
    for block in model.decoder.block:
        block.layer[0].SelfAttention = ShortSelfAttention(block.layer[0].SelfAttention, relative_bias)
        block.layer[1].EncDecAttention = FewQueryCrossAttention(block.layer[1].EncDecAttention, model.dtype)


def _add_position_bias(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Forward pre-hook: add to `kwargs` a `position_bias` sized for the batch's longest sequence.

    T5's own bias would be quadratic in the whole packed length.
    """
    max_length = max(kwargs["backend"].lengths)
    return args, {**kwargs, "position_bias": module.compute_bias(max_length, max_length).contiguous()}


def _split_weight_by_head(layer: Any, num_heads: int, dtype: torch.dtype) -> nn.Parameter:
    """Return the weight of `layer`, dequantized if necessary, as (num_heads, head_size, hidden_size)."""
    if layer.weight.is_floating_point():
        weight = layer.weight.data
    else:
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    return nn.Parameter(weight.to(dtype).unflatten(0, (num_heads, -1)), requires_grad=False)
