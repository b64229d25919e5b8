"""The `EncodeBackend` of a model with a sequence classification head."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from deployments.config.base import Dtype, Quantization
from deployments.engine.attention.backend import BERT_LIKE
from deployments.engine.device import Device
from deployments.engine.encode.runner import EncodeRunner, NetworkInputs
from deployments.engine.layers.patch import patch_layers
from deployments.engine.loader import get_context_length, get_position_offset, load_model, read_config
from deployments.engine.networks.bert import BertLike
from deployments.engine.tokenizer import TokenizedInput


class SequenceScorer:
    def __init__(self, model_directory: Path, device: Device, dtype: Dtype | None, quantization: Quantization) -> None:
        # Other architectures pool inside the model, which cannot separate the sequences of a packed batch.
        packed = read_config(model_directory).model_type in BERT_LIKE and device.gpus <= 1
        self.network = load_model(
            model_directory, AutoModelForSequenceClassification, device, dtype or "float32", packed=packed
        )
        self.position_limit = get_context_length(self.network.config) - get_position_offset(self.network)
        self._fused_encoder = BertLike.install(self.network, quantization)
        patch_layers(self.network, quantization)
        self._runner = EncodeRunner(self.network, device)

    def forward(self, batch: list[TokenizedInput]) -> np.ndarray:
        """Return the logits, (sequences, labels)."""
        outputs = self._runner.run_batch(batch, self._compute_logits)
        return torch.cat([logits[: len(layout.sequences)] for layout, logits in outputs]).float().cpu().numpy()

    def _compute_logits(self, inputs: NetworkInputs) -> Tensor:
        """Return a row of label logits for each of `inputs.starts`."""
        if not self._fused_encoder:
            return self.network(**inputs.kwargs).logits
        cls_states = self._fused_encoder(**inputs.kwargs, output_indices=inputs.starts)[:, None]
        pooler = self.network.base_model.pooler
        return self.network.classifier(pooler(cls_states) if pooler else cls_states)
