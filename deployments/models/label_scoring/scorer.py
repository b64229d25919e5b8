"""The `EncodeBackend` for tasks with labels: the logits of any candidate tokens after a prompt and a label prefix."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deployments.engine.device import to_device
from deployments.engine.encode.runner import NetworkInputs
from deployments.engine.tokenizer import TokenizedInput
from deployments.models.label_scoring.yes_no import HeadWeights, YesNoScorer
from deployments.schemas.verification.task import MAX_LABELS


class LabelScorer(YesNoScorer):
    _prefers_batch_invariance = True

    def append_label_prefix(
        self, prompt: TokenizedInput, prefix_ids: list[int], candidate_ids: list[int]
    ) -> TokenizedInput:
        """Return a new sequence that requests the logits of `candidate_ids` after `prompt` and `prefix_ids`."""
        target_length = len(prefix_ids) if self._is_encoder_decoder else 0
        return TokenizedInput(prompt.ids + prefix_ids, target_length=target_length, candidate_ids=candidate_ids)

    def forward(self, batch: list[TokenizedInput]) -> np.ndarray:
        """Return the logits of each sequence's `candidate_ids`, or of the answer tokens, zero-padded to MAX_LABELS."""
        outputs = np.zeros((len(batch), MAX_LABELS), np.float32)
        yes_no_indices = [index for index, sequence in enumerate(batch) if sequence.candidate_ids is None]
        if yes_no_indices:
            logits = super().forward([batch[index] for index in yes_no_indices])
            outputs[yes_no_indices, : logits.shape[1]] = logits
        label_indices = [index for index, sequence in enumerate(batch) if sequence.candidate_ids is not None]
        if label_indices:
            label_indices.sort(key=lambda index: _get_prompt_length(batch[index]))
            sequences = [batch[index] for index in label_indices]
            token_ids = sorted({token_id for sequence in sequences for token_id in sequence.candidate_ids or []})
            for index, logits in zip(label_indices, self._score_tokens(sequences, token_ids), strict=True):
                columns = np.searchsorted(token_ids, batch[index].candidate_ids or [])
                outputs[index, : len(columns)] = logits[columns]
        return outputs

    def _score_tokens(self, sequences: list[TokenizedInput], token_ids: list[int]) -> np.ndarray:
        """Return the logits of `token_ids` after each sequence, (sequences, tokens).

        This runs eagerly, because a CUDA graph would replay the head weights that it captured.
        """
        head_weights = self._head.select_rows(token_ids)
        prompts = [replace(sequence, ids=sequence.ids[: _get_prompt_length(sequence)]) for sequence in sequences]
        decoder_prefixes = [sequence.ids[_get_prompt_length(sequence) :] for sequence in sequences]
        logits = []
        start = 0
        for layout, inputs in self._runner.prepare_inputs(prompts):
            end = start + len(layout.sequences)
            if self._is_encoder_decoder:
                logits.append(self._compute_decoder_logits(inputs, decoder_prefixes[start:end], head_weights))
            else:
                logits.append(self._select_last_logits(self._compute_logits(inputs, head_weights), layout))
            start = end
        return torch.cat(logits).cpu().numpy()

    def _compute_decoder_logits(
        self, inputs: NetworkInputs, decoder_prefixes: list[list[int]], head_weights: HeadWeights
    ) -> Tensor:
        """Return an encoder-decoder model's next-token logits after each sequence's decoder prefix."""
        lengths = list(map(len, decoder_prefixes))
        start_token_id = self.network.generation_config.decoder_start_token_id
        decoder_input_ids = np.full((len(lengths), 1 + max(lengths)), start_token_id)  # also used as right padding
        for row, prefix_ids in zip(decoder_input_ids, decoder_prefixes, strict=True):
            row[1 : 1 + len(prefix_ids)] = prefix_ids
        kwargs = inputs.kwargs | {"decoder_input_ids": to_device(decoder_input_ids, inputs.starts.device)}
        logits = self._call_network(kwargs, head_weights)
        return logits[torch.arange(len(lengths), device=logits.device), to_device(lengths, logits.device)]


def _get_prompt_length(sequence: TokenizedInput) -> int:
    """Return the number of tokens that go to the encoder, which is all of them for a causal model."""
    return len(sequence) - sequence.target_length
