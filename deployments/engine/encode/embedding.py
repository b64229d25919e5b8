"""The dense and the SPLADE `EncodeBackend`: a forward pass, followed by pooling."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deployments.config.base import Quantization
from deployments.engine.device import Device
from deployments.engine.encode.batcher import SequenceOutputs
from deployments.engine.encode.pooling import pool_states
from deployments.engine.encode.runner import BatchLayout, EncodeRunner, NetworkInputs
from deployments.engine.layers.patch import patch_layers
from deployments.engine.networks.bert import BertLike
from deployments.engine.tokenizer import TokenizedInput


class DenseEmbeddingBackend:
    """Concatenates the result of each of `pooling_modes`, and applies `head` to it."""

    def __init__(
        self, network: Any, device: Device, quantization: Quantization, pooling_modes: list[str], head: nn.Module
    ) -> None:
        network.config.use_cache = False
        if getattr(network, "pooler", None) is not None:
            network.pooler = None
        self._network = network
        self._fused_encoder = BertLike.install(network, quantization)
        patch_layers(network, quantization)
        self._pooling_modes = pooling_modes
        self._head = head.to(network.device)
        self._runner = EncodeRunner(network, device)

    def forward(self, batch: list[TokenizedInput]) -> SequenceOutputs:
        """Return each sequence's pooled vector, or its (tokens, hidden) states if it sets `return_token_states`."""
        pooled_parts = []
        token_states: list[np.ndarray] = []
        for layout, output in self._runner.run_batch(batch, self._compute_hidden_states):
            hidden_states = output.float()
            pooled_by_mode = [pool_states(hidden_states, layout, mode) for mode in self._pooling_modes]
            pooled_parts.append(torch.cat(pooled_by_mode, dim=1))
            token_states += _copy_token_states(hidden_states, layout)
        vectors = self._head(torch.cat(pooled_parts)).cpu().numpy()
        if not token_states:
            return vectors
        remaining_states = iter(token_states)
        return [
            next(remaining_states) if sequence.return_token_states else vector
            for sequence, vector in zip(batch, vectors, strict=True)
        ]

    def _compute_hidden_states(self, inputs: NetworkInputs) -> Tensor:
        """Return the last layer's states, (tokens, hidden)."""
        if self._fused_encoder:
            return self._fused_encoder(**inputs.kwargs)
        return self._network(**inputs.kwargs)[0].flatten(0, 1)


class SpladeBackend:
    """Pools log(1 + relu(logits)) of a masked language model over each sequence's tokens."""

    def __init__(
        self, network: Any, device: Device, quantization: Quantization, pooling_mode: str, double_log1p: bool
    ) -> None:
        self._network = network
        self._fused_encoder = BertLike.install(network, quantization)
        patch_layers(network, quantization)
        self._pooling_mode = pooling_mode
        self._double_log1p = double_log1p
        self._runner = EncodeRunner(network, replace(device, cuda_graphs=False))

    def forward(self, batch: list[TokenizedInput]) -> SequenceOutputs:
        """Return a (2, nonzero entries) array for each sequence: the token ids, and their weights."""
        outputs = self._runner.run_batch(batch, self._compute_logits)
        vectors = torch.cat([self._pool_logits(logits, layout) for layout, logits in outputs]).cpu().numpy()
        return [np.stack([vector.nonzero()[0], vector[vector != 0]], dtype=np.float32) for vector in vectors]

    def _compute_logits(self, inputs: NetworkInputs) -> Tensor:
        """Return the masked language model's logits, (tokens, vocabulary)."""
        if not self._fused_encoder:
            return self._network(**inputs.kwargs).logits.flatten(0, 1)
        lm_head = self._network.cls if hasattr(self._network, "cls") else self._network.lm_head
        return lm_head(self._fused_encoder(**inputs.kwargs))

    def _pool_logits(self, logits: Tensor, layout: BatchLayout) -> Tensor:
        """Reduce (tokens, vocabulary) logits to (sequences, vocabulary) SPLADE weights."""
        if self._pooling_mode == "sum":
            return pool_states(self._apply_activation(logits), layout, "sum")
        # The activation is monotonic, so pooling first gives the same result with less work.
        return self._apply_activation(pool_states(logits, layout, "max"))

    def _apply_activation(self, logits: Tensor) -> Tensor:
        """Return log1p(relu(logits)), computed in place, with a second log1p if the checkpoint specifies one."""
        weights = logits.float().relu_().log1p_()
        return weights.log1p_() if self._double_log1p else weights


def _copy_token_states(hidden_states: Tensor, layout: BatchLayout) -> list[np.ndarray]:
    """Return a host copy of the states of each sequence that sets `return_token_states`."""
    spans = [
        slice(start, start + len(sequence))
        for start, sequence in zip(layout.starts, layout.sequences, strict=True)
        if sequence.return_token_states
    ]
    if not spans:
        return []
    host_states = hidden_states.cpu().numpy()
    return [host_states[span].copy() for span in spans]
