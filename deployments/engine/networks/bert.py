"""A low-overhead forward pass for BERT, RoBERTa and XLM-R, on weights that transformers has loaded.

A short query is a few milliseconds of arithmetic, so per-operator Python overhead is visible in its latency.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deployments.config.base import Quantization
from deployments.engine.attention.backend import BERT_LIKE, AttentionBackend, AttentionParams
from deployments.engine.layers.patch import build_merged_linear, fuse_activation

Operator = Callable[[Tensor], Tensor]


class EncoderLayer(NamedTuple):
    qkv_proj: Operator
    o_proj: Operator
    attention_norm: Operator
    up_proj: Operator  # includes the activation
    down_proj: Operator
    mlp_norm: Operator


class BertLike(nn.Module):
    def __init__(self, model: Any, quantization: Quantization) -> None:
        """Take over the encoder layers of `model`, removing them one at a time so that no weight is held twice."""
        super().__init__()
        config = model.config
        self.linears = nn.ModuleList()
        self.embeddings = model.base_model.embeddings
        self._embedding_tables = (
            self.embeddings.word_embeddings,
            self.embeddings.token_type_embeddings,
            self.embeddings.position_embeddings,
        )
        self._embedding_norm = _build_layer_norm(self.embeddings.LayerNorm)
        self._num_heads = config.num_attention_heads
        head_size = config.hidden_size // self._num_heads
        self._attention_params = AttentionParams(scale=head_size**-0.5, causal=config.is_decoder)
        self.layers = []
        hf_layers = model.base_model.encoder.layer
        while hf_layers:
            self.layers.append(self._convert_layer(hf_layers.pop(0), model, quantization))

    def _convert_layer(self, hf_layer: Any, model: Any, quantization: Quantization) -> EncoderLayer:
        """Return the operators of one transformers layer. Its linear layers are registered in `linears`."""

        def add_linear(*projections: nn.Module) -> nn.Module:
            self.linears.append(build_merged_linear(projections, model, quantization))
            return self.linears[-1]

        attention = hf_layer.attention
        intermediate = hf_layer.intermediate
        return EncoderLayer(
            qkv_proj=add_linear(attention.self.query, attention.self.key, attention.self.value).forward,
            o_proj=add_linear(attention.output.dense).forward,
            attention_norm=_build_layer_norm(attention.output.LayerNorm),
            up_proj=fuse_activation(add_linear(intermediate.dense), intermediate.intermediate_act_fn, model),
            down_proj=add_linear(hf_layer.output.dense).forward,
            mlp_norm=_build_layer_norm(hf_layer.output.LayerNorm),
        )

    @classmethod
    def install(cls, model: Any, quantization: Quantization) -> "BertLike | None":
        """Replace the encoder of `model`, and return the replacement.

        Return None for another architecture, and for a model that is sharded over several GPUs.
        """
        is_sharded = len({parameter.device for parameter in model.parameters()}) > 1
        if model.config.model_type not in BERT_LIKE or is_sharded:
            return None
        encoder = cls(model, quantization)
        model.base_model.encoder = encoder
        return encoder

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        backend: AttentionBackend,
        token_type_ids: Tensor | None = None,
        output_indices: Tensor | None = None,
    ) -> Tensor:
        """Return the final hidden states, (tokens, hidden), of all tokens or of those in `output_indices`.

        The id tensors are one packed batch, (1, tokens).
        """
        word_table, type_table, position_table = (table.weight for table in self._embedding_tables)
        hidden_states = torch.embedding(word_table, input_ids[0])
        hidden_states.add_(type_table[0] if token_type_ids is None else torch.embedding(type_table, token_type_ids[0]))
        hidden_states.add_(torch.embedding(position_table, position_ids[0]))
        hidden_states = self._embedding_norm(hidden_states)
        qkv_shape = (1, len(hidden_states), 3 * self._num_heads, -1)
        for layer in self.layers:
            query, key, value = layer.qkv_proj(hidden_states).view(qkv_shape).transpose(1, 2).chunk(3, 1)
            attention_output = backend.attend(None, query, key, value, self._attention_params)
            attention_output = attention_output.reshape(hidden_states.shape)
            if output_indices is not None and layer is self.layers[-1]:  # no later layer reads the other tokens
                attention_output = attention_output[output_indices]
                hidden_states = hidden_states[output_indices]
            hidden_states = layer.attention_norm(layer.o_proj(attention_output).add_(hidden_states))
            hidden_states = layer.mlp_norm(layer.down_proj(layer.up_proj(hidden_states)).add_(hidden_states))
        return hidden_states


def _build_layer_norm(norm: nn.LayerNorm) -> Operator:
    """Return a function that is equivalent to `norm`, with its own copy of the weights and no module overhead."""
    arguments = (norm.normalized_shape, norm.weight.clone(), norm.bias.clone(), norm.eps)
    return lambda x: torch.layer_norm(x, *arguments)
