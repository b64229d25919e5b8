"""The `EncodeBackend` for query likelihood: an encoder-decoder model's log probability of a target after a prompt."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

from deployments.common.errors import SetupError
from deployments.config.base import Dtype, Quantization
from deployments.engine.device import Device, to_device
from deployments.engine.encode.runner import BatchLayout, EncodeRunner, NetworkInputs
from deployments.engine.layers.patch import patch_layers
from deployments.engine.loader import load_model, read_config
from deployments.engine.tokenizer import TokenizedInput


class LikelihoodScorer:
    def __init__(self, model_directory: Path, device: Device, dtype: Dtype, quantization: Quantization) -> None:
        if not read_config(model_directory).is_encoder_decoder:
            raise SetupError("query_likelihood needs an encoder-decoder model, such as flan-t5")
        self.network = load_model(
            model_directory, AutoModelForSeq2SeqLM, device, dtype, quantization, one_decoder_step=False
        )
        patch_layers(self.network, quantization)
        self._encoder = self.network.get_encoder()
        self._runner = EncodeRunner(self.network, device)

    def forward(self, batch: list[TokenizedInput]) -> np.ndarray:
        """Return the mean log probability of each sequence's target tokens, (sequences, 1)."""
        scores = np.empty((len(batch), 1), np.float32)
        # Group by target length, so that the decoder needs no padding. One request's documents share a target.
        for target_length in {sequence.target_length for sequence in batch}:
            indices = [index for index, sequence in enumerate(batch) if sequence.target_length == target_length]
            scores[indices, 0] = self._score_sequences([batch[index] for index in indices], target_length)
        return scores

    def _score_sequences(self, sequences: list[TokenizedInput], target_length: int) -> np.ndarray:
        """Return the mean log probability of the last `target_length` tokens of each sequence."""
        prompts = [TokenizedInput(sequence.ids[:-target_length]) for sequence in sequences]
        targets = to_device(np.array([sequence.ids[-target_length:] for sequence in sequences]), self.network.device)
        scores = []
        start = 0
        for layout, encoder_states in self._runner.run_batch(prompts, self._run_encoder):
            end = start + len(layout.sequences)
            scores.append(self._run_decoder(encoder_states, layout, targets[start:end]))
            start = end
        return torch.cat(scores).cpu().numpy()

    def _run_encoder(self, inputs: NetworkInputs) -> Tensor:
        """Return the encoder's states, (tokens, hidden)."""
        return self._encoder(**inputs.kwargs)[0].flatten(0, 1)

    def _run_decoder(self, encoder_states: Tensor, layout: BatchLayout, targets: Tensor) -> Tensor:
        """Return the mean log probability of each row of `targets`, given the flattened states of its prompt."""
        device = encoder_states.device
        first_indices = np.array(layout.starts)[:, None]
        last_indices = np.array(layout.last_token_indices)[:, None]
        token_indices = first_indices + np.arange((last_indices - first_indices).max() + 1)
        padded_states = encoder_states[to_device(np.minimum(token_indices, last_indices), device)]
        logits = self.network(
            encoder_outputs=(padded_states,),
            attention_mask=to_device(token_indices <= last_indices, device),
            decoder_input_ids=self.network.prepare_decoder_input_ids_from_labels(targets),
            use_cache=False,
        ).logits.float()
        return logits.log_softmax(-1).gather(2, targets[..., None]).mean((1, 2))
