"""The `EncodeBackend` that returns a few answer tokens' next-token logits from a causal or encoder-decoder model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from deployments.common.errors import SetupError
from deployments.config.base import Dtype, Quantization
from deployments.engine.attention.shared_prefix import get_shared_prefix_length
from deployments.engine.device import Device, to_device
from deployments.engine.encode.runner import BatchLayout, EncodeRunner, NetworkInputs
from deployments.engine.layers.linear import has_integer_layers
from deployments.engine.layers.patch import patch_layers
from deployments.engine.loader import load_model, read_config
from deployments.engine.tokenizer import TextTokenizer, TokenizedInput

# Of both answer tokens together, over the whole vocabulary. SmolLM2-135M-Instruct gives yes and no 3e-3.
_MIN_ANSWER_PROBABILITY = 1e-6


class HeadWeights(NamedTuple):
    """Some or all rows of the output layer."""

    weight: Tensor
    bias: Tensor | None


class AnswerHead(nn.Module):
    """The output layer, reduced to the answers' rows in float32. The model still applies its scaling and soft cap."""

    def __init__(self, lm_head: nn.Linear, answer_ids: list[int]) -> None:
        super().__init__()
        if not lm_head.weight.is_floating_point():
            raise SetupError("its output layer is quantized, so the answer logits cannot be exact")
        self.vocabulary_weight = lm_head.weight
        self.vocabulary_bias = lm_head.bias
        self.weight, self.bias = self.select_rows(answer_ids)

    def select_rows(self, token_ids: list[int]) -> HeadWeights:
        """Return a float32 copy of the output layer's rows for `token_ids`."""
        indices = to_device(token_ids, self.vocabulary_weight.device)
        bias = None if self.vocabulary_bias is None else self.vocabulary_bias[indices].float()
        return HeadWeights(self.vocabulary_weight[indices].float(), bias)

    def get_all_rows(self) -> HeadWeights:
        """Return the whole output layer in its own dtype, without a copy."""
        bias = None if self.vocabulary_bias is None else self.vocabulary_bias.data
        return HeadWeights(self.vocabulary_weight.data, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return nn.functional.linear(hidden_states.to(self.weight), self.weight, self.bias)


class YesNoScorer:
    # If set, a model with integer layers runs batch-invariant attention, because 8-bit rounding amplifies differences.
    _prefers_batch_invariance = False

    def __init__(
        self,
        model_directory: Path,
        device: Device,
        dtype: Dtype,
        answer_ids: list[int],
        quantization: Quantization = "none",
    ) -> None:
        self._is_encoder_decoder = read_config(model_directory).is_encoder_decoder
        auto_class = AutoModelForSeq2SeqLM if self._is_encoder_decoder else AutoModelForCausalLM
        self.network = load_model(model_directory, auto_class, device, dtype, quantization)
        self._head = AnswerHead(self.network.get_output_embeddings(), answer_ids)
        self.network.set_output_embeddings(self._head)
        patch_layers(self.network, quantization)
        self._head_name = next(name for name, module in self.network.named_modules() if module is self._head)
        batch_invariant = self._prefers_batch_invariance and has_integer_layers(self.network)
        self._runner = EncodeRunner(self.network, device, last_token_only=True, batch_invariant=batch_invariant)

    def check_answer_probability(self, prompts: Iterable[list[int]], answer_ids: list[int], description: str) -> None:
        """Raise SetupError if the model gives `answer_ids` a negligible probability after every one of `prompts`.

        Scores would then compare tokens that the model never generates. Call this before the worker starts.
        """
        probabilities = []
        for prompt_ids in prompts:
            probability = self._compute_next_token_probabilities(prompt_ids)[answer_ids].sum()
            # `not <` is also true for NaN, which passes here and fails each request as a non-finite output.
            if not probability < _MIN_ANSWER_PROBABILITY:
                return
            probabilities.append(probability)
        if probabilities:
            raise SetupError(
                f"the answers {description} have a negligible probability as the model's first token "
                f"({max(probabilities):.0e}, minimum {_MIN_ANSWER_PROBABILITY:.0e}); "
                "use the answers that it writes, or a model that can answer without thinking"
            )

    def release_vocabulary(self) -> None:
        """Free the output layer's weight, except for the answer tokens' rows. No other token can be scored after."""
        del self._head.vocabulary_weight

    def mark_shared_prefix(self, sequences: list[TokenizedInput]) -> list[TokenizedInput]:
        """Set `shared_prefix_length` on each of `sequences` and return them, so a batch computes the prefix once."""
        prefix_length = get_shared_prefix_length(sequences) if self._runner.shares_prefixes else 0
        for sequence in sequences:
            sequence.shared_prefix_length = prefix_length
        return sequences

    def forward(self, batch: list[TokenizedInput]) -> np.ndarray:
        """Return the answer tokens' logits after each sequence, (sequences, answers)."""
        outputs = self._runner.run_batch(batch, self._compute_logits)
        return torch.cat([self._select_last_logits(logits, layout) for layout, logits in outputs]).cpu().numpy()

    @torch.inference_mode()
    def _compute_next_token_probabilities(self, prompt_ids: list[int]) -> np.ndarray:
        """Return the probability of every token of the vocabulary after one prompt."""
        [(layout, inputs)] = self._runner.prepare_inputs([TokenizedInput(prompt_ids)])
        logits = self._compute_logits(inputs, self._head.get_all_rows())
        return self._select_last_logits(logits, layout)[0].float().softmax(0).cpu().numpy()

    def _compute_logits(self, inputs: NetworkInputs, head_weights: HeadWeights | None = None) -> Tensor:
        """Return a row of logits for each token, or for each sequence's first decoder step in an encoder-decoder."""
        kwargs = inputs.kwargs
        if self._is_encoder_decoder:
            start_token_id = self.network.generation_config.decoder_start_token_id
            kwargs = kwargs | {"decoder_input_ids": torch.full_like(inputs.starts, start_token_id)[:, None]}
        return self._call_network(kwargs, head_weights).flatten(0, 1)

    def _call_network(self, kwargs: dict[str, Any], head_weights: HeadWeights | None) -> Tensor:
        """Return the network's logits for the rows in `head_weights`, or for the answer tokens if it is None."""
        kwargs = kwargs | {"use_cache": False}
        if head_weights is None:
            return self.network(**kwargs).logits
        # The logits must come from the network's own `forward`, which applies its logit scaling and soft cap.
        parameters = {f"{self._head_name}.weight": head_weights.weight}
        if head_weights.bias is not None:
            parameters[f"{self._head_name}.bias"] = head_weights.bias
        return torch.func.functional_call(self.network, parameters, (), kwargs, tie_weights=False).logits

    def _select_last_logits(self, logits: Tensor, layout: BatchLayout) -> Tensor:
        """Reduce the result of `_compute_logits` to one row of next-token logits for each sequence."""
        if self._is_encoder_decoder:
            return logits
        return logits[to_device(layout.last_token_indices, logits.device)]


def get_answer_ids(tokenizer: TextTokenizer, *answers: str | None) -> list[int]:
    """Return the first token id of each answer that is not None. Raise SetupError if two are equal."""
    token_ids = [tokenizer.get_first_token_id(answer) for answer in answers if answer is not None]
    if len(set(token_ids)) < len(token_ids):
        raise SetupError(f"the answers {answers} begin with the same token")
    return token_ids
