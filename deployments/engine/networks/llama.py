"""A low-overhead forward pass for Gemma, Llama, Mistral and Qwen models, on weights that transformers has loaded.

A decode step is hundreds of small operators, so the operator count is visible in the token rate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from deployments.common.errors import SetupError
from deployments.config.base import Quantization
from deployments.engine.attention.backend import AttentionParams
from deployments.engine.attention.kernels import apply_softcap
from deployments.engine.layers.patch import build_merged_linear, get_fast_activation, release_weights_file

Operator = Callable[[Tensor], Tensor]
Dropout = Callable[[int, Tensor], Tensor]  # takes the index of a dropout site (two per layer), and that site's input


class CachedAttention(Protocol):
    def attend(self, layer_index: int, query: Tensor, key_value: Tensor, params: AttentionParams) -> Tensor:
        """Cache `key_value`, (tokens, 2 * num_kv_heads, head_size), and return (tokens, num_heads * head_size)."""


@dataclass(slots=True)
class DecoderLayer:
    device: torch.device
    layer_type: str | None  # Gemma 3 has a RoPE table for each layer type
    attention_params: AttentionParams
    attention_norm: Operator
    qkv_proj: Operator
    qk_norm: Operator | None
    o_proj: Operator
    attention_output_norm: Operator | None  # Gemma 2 and 3 also normalize the output of each residual branch
    mlp_norm: Operator
    gate_up_proj: Operator
    activation: Operator
    down_proj: Operator
    mlp_output_norm: Operator | None


class LlamaLike(nn.Module):
    def __init__(self, model: Any, quantization: Quantization) -> None:
        """Take over the decoder layers of `model`, removing them one at a time so that no weight is held twice."""
        super().__init__()
        self.config = model.config.get_text_config()
        if getattr(self.config, "use_bidirectional_attention", False):
            raise SetupError("the model cannot generate: its config sets use_bidirectional_attention")
        self.dtype = model.dtype
        self.device = model.device
        self._quantization = quantization
        decoder = model.get_decoder()
        self.embed_tokens = decoder.embed_tokens
        self.rotary_emb = decoder.rotary_emb
        self.linears = nn.ModuleList()
        attention = decoder.layers[0].self_attn
        self.head_size = attention.head_dim
        self.num_heads = attention.q_proj.out_features // self.head_size
        self.num_kv_heads = attention.k_proj.out_features // self.head_size
        self.layers = []
        while decoder.layers:
            self.layers.append(self._convert_layer(decoder.layers.pop(0)))
        lm_head = model.get_output_embeddings()
        self.vocab_size = lm_head.out_features
        self._final_norm = self._build_rms_norm(decoder.norm)
        self._lm_head_device = lm_head.weight.device
        self._lm_head = self._add_linear(lm_head)
        # As in transformers, Gemma 3 with a vision tower has no soft cap.
        self._logit_softcap = getattr(model.config, "final_logit_softcapping", None)
        release_weights_file(self.embed_tokens)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        logits_indices: Tensor,
        attention: CachedAttention,
        dropout: Dropout | None,
    ) -> Tensor:
        """Return the next-token logits, (len(logits_indices), vocabulary), at `logits_indices` of a packed batch."""
        residual = self.embed_tokens(input_ids)  # (tokens, hidden_size)
        qkv_shape = (len(input_ids), -1, self.head_size)
        num_qk_heads = self.num_heads + self.num_kv_heads
        split_sizes = (self.num_heads, 2 * self.num_kv_heads)
        device = self.device
        rope_by_layer_type: dict[str | None, tuple[Tensor, Tensor]] = {}
        for index, layer in enumerate(self.layers):
            if layer.device != device:
                device = layer.device
                residual = residual.to(device)
                rope_by_layer_type = {}
            if layer.layer_type not in rope_by_layer_type:
                rope_by_layer_type[layer.layer_type] = self._compute_rope(residual, positions, layer.layer_type)
            cos, sin = rope_by_layer_type[layer.layer_type]

            hidden_states = layer.attention_norm(residual)
            if dropout:
                hidden_states = dropout(2 * index, hidden_states)
            qkv = layer.qkv_proj(hidden_states).view(qkv_shape)
            qk = qkv.narrow(1, 0, num_qk_heads)  # a view, so the norm and RoPE update `qkv` in place
            if layer.qk_norm:
                qk.copy_(layer.qk_norm(qk))
            swapped_halves = qk.roll(self.head_size // 2, 2)
            qk.mul_(cos).addcmul_(swapped_halves, sin)
            query, key_value = qkv.split_with_sizes(split_sizes, 1)
            hidden_states = attention.attend(index, query, key_value, layer.attention_params)
            if dropout:
                hidden_states = dropout(2 * index + 1, hidden_states)
            hidden_states = layer.o_proj(hidden_states)
            if layer.attention_output_norm:
                hidden_states = layer.attention_output_norm(hidden_states)
            residual.add_(hidden_states)

            if layer is self.layers[-1]:  # no later layer reads the other tokens
                residual = residual.index_select(0, logits_indices.to(device))
            gate, up = layer.gate_up_proj(layer.mlp_norm(residual)).chunk(2, 1)
            hidden_states = layer.down_proj(layer.activation(gate).mul_(up))
            if layer.mlp_output_norm:
                hidden_states = layer.mlp_output_norm(hidden_states)
            residual.add_(hidden_states)
        logits = self._lm_head(self._final_norm(residual).to(self._lm_head_device))
        return apply_softcap(logits, self._logit_softcap)

    def _compute_rope(self, hidden_states: Tensor, positions: Tensor, layer_type: str | None) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines, each (tokens, 1, head_size). The sines include `rotate_half`'s sign."""
        if layer_type:
            tables = self.rotary_emb(hidden_states, positions[None], layer_type)
        else:
            tables = self.rotary_emb(hidden_states, positions[None])
        cos, sin = (table[0, :, None].to(hidden_states.device) for table in tables)
        sin[..., : self.head_size // 2].neg_()
        return cos, sin

    def _convert_layer(self, hf_layer: Any) -> DecoderLayer:
        """Return the operators of one transformers layer, with the projections of each input merged."""
        attention = hf_layer.self_attn
        mlp = hf_layer.mlp
        model_type = self.config.model_type
        window_size = getattr(self.config if model_type == "mistral" else attention, "sliding_window", None)
        softcap = attention.attn_logit_softcapping if model_type == "gemma2" else None
        qk_norm = None
        if getattr(attention, "q_norm", None):
            head_norms = [attention.q_norm] * self.num_heads + [attention.k_norm] * self.num_kv_heads
            qk_norm = self._build_rms_norm(*head_norms)
        if hasattr(hf_layer, "pre_feedforward_layernorm"):
            attention_output_norm = self._build_rms_norm(hf_layer.post_attention_layernorm)
            mlp_norm = self._build_rms_norm(hf_layer.pre_feedforward_layernorm)
            mlp_output_norm = self._build_rms_norm(hf_layer.post_feedforward_layernorm)
        else:
            attention_output_norm = None
            mlp_norm = self._build_rms_norm(hf_layer.post_attention_layernorm)
            mlp_output_norm = None
        return DecoderLayer(
            device=hf_layer.input_layernorm.weight.device,
            layer_type=attention.layer_type if model_type == "gemma3_text" else None,
            attention_params=AttentionParams(attention.scaling, causal=True, window_size=window_size, softcap=softcap),
            attention_norm=self._build_rms_norm(hf_layer.input_layernorm),
            qkv_proj=self._add_linear(attention.q_proj, attention.k_proj, attention.v_proj),
            qk_norm=qk_norm,
            o_proj=self._add_linear(attention.o_proj),
            attention_output_norm=attention_output_norm,
            mlp_norm=mlp_norm,
            gate_up_proj=self._add_linear(mlp.gate_proj, mlp.up_proj),
            activation=get_fast_activation(mlp.act_fn, self),
            down_proj=self._add_linear(mlp.down_proj),
            mlp_output_norm=mlp_output_norm,
        )

    def _add_linear(self, *projections: nn.Module) -> Operator:
        """Merge `projections` into one layer, register it in `linears`, and return its forward function."""
        self.linears.append(build_merged_linear(projections, self, self._quantization, rotated=True))
        return self.linears[-1].forward

    def _build_rms_norm(self, *norms: Any) -> Operator:
        """Return a function that is equivalent to one RMSNorm module. Given several, it applies one to each head."""
        weight = torch.stack([norm.weight for norm in norms]).squeeze(0)
        if self.config.model_type.startswith("gemma"):
            weight = weight.float() + 1
        size = weight.shape[-1]
        eps = self.config.rms_norm_eps
        if weight.is_cpu and self.dtype == torch.float32:  # on a CPU, `rms_norm` runs twice as many operators
            weight = weight * math.sqrt(size)
            min_norm = torch.tensor(math.sqrt(size * eps))
            return lambda x: (x * weight).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(min_norm))
        if weight.dim() == 1 and weight.dtype == self.dtype:
            return lambda x: rms_norm(x, (size,), weight, eps)
        return lambda x: rms_norm(x.float(), (size,), None, eps).mul_(weight).to(x.dtype)
