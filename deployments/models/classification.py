"""Classifies texts or text pairs with the checkpoint's labels, as transformers' text-classification pipeline does."""

from functools import partial
from typing import Any

import torch

from deployments.common.errors import BadRequestError, ContextLengthError
from deployments.config.models.classifier import ClassifierConfig
from deployments.engine.device import Device
from deployments.engine.encode.batcher import Batcher
from deployments.engine.loader import resolve_max_length
from deployments.engine.tokenizer import TextTokenizer, exceeds_length
from deployments.models.batched import BatchedModel, TokenizedRequest, stack_finite_outputs
from deployments.models.sequence_scorer import SequenceScorer
from deployments.models.truncation import split_token_budget, truncate_ids
from deployments.schemas.classification import ClassificationResult, ClassifierApi, ClassifyRequest


class ClassificationModel(BatchedModel, ClassifierApi):
    def __init__(self, config: ClassifierConfig, device: Device) -> None:
        super().__init__(config, device)
        scorer = SequenceScorer(self.model_directory, device, config.dtype, config.quantization)
        self.network = scorer.network
        self.tokenizer = TextTokenizer(self.model_directory)
        self._labels = [label for _, label in sorted(self.network.config.id2label.items())]
        default_length = self.tokenizer.hf_tokenizer.model_max_length
        self.max_length = resolve_max_length(config.max_length, default_length, scorer.position_limit)
        self.worker = Batcher(scorer, config, device, self.max_length)

    async def probe(self) -> None:
        await self.classify(ClassifyRequest(inputs=[["a"]]))

    async def classify(self, request: ClassifyRequest) -> ClassificationResult:
        character_counts = [sum(map(len, texts)) for texts in request.inputs]
        tokenized, result = await self._tokenize_and_run(character_counts, partial(self._encode, request))
        scores = torch.from_numpy(stack_finite_outputs(result.outputs))
        problem_type = self.network.config.problem_type
        if not (request.raw_scores or problem_type == "regression"):
            labels_are_independent = problem_type == "multi_label_classification" or len(self._labels) == 1
            scores = scores.sigmoid() if labels_are_independent else scores.softmax(1)
        return ClassificationResult(self._labels, scores.tolist(), tokenized.token_count, tokenized.truncated_indices)

    def _get_info_details(self) -> dict[str, Any]:
        id2label = {str(index): label for index, label in enumerate(self._labels)}
        label2id = {label: index for index, label in enumerate(self._labels)}
        return {"tei_model_type": {"classifier": {"id2label": id2label, "label2id": label2id}}}

    def _encode(self, request: ClassifyRequest) -> TokenizedRequest:
        """Tokenize each text or pair, truncating the longer text of a pair first."""
        max_length = min(request.max_length or self.max_length, self.max_length)
        from_end = self.tokenizer.resolve_truncation(request.truncate) == "start"
        all_texts = [text for texts in request.inputs for text in texts]
        remaining_ids = iter(self.tokenizer.encode_untrusted(all_texts, max_length, from_end=from_end))
        sequences = []
        truncated_indices = []
        for index, texts in enumerate(request.inputs):
            text_ids = [next(remaining_ids) for _ in texts]
            token_budget = max_length - self.tokenizer.count_special_tokens(len(texts))
            if token_budget < len(texts):
                raise BadRequestError(f"max_length: {max_length} is too small for the special tokens and the text")
            lengths = split_token_budget(list(map(len, text_ids)), token_budget)
            if any(map(exceeds_length, text_ids, lengths)):
                if request.truncate == "none":
                    raise ContextLengthError(
                        f"input {index} is longer than the limit of {max_length} tokens, and truncation is off"
                    )
                truncated_indices.append(index)
            kept_ids = [truncate_ids(ids, length, from_end) for ids, length in zip(text_ids, lengths, strict=True)]
            sequence = self.tokenizer.add_special_tokens(*kept_ids)
            if not sequence:
                raise BadRequestError(f"input {index} has no tokens for this model")
            sequences.append(sequence)
        self._check_embeddable(sequences)
        return TokenizedRequest(sequences, truncated_indices)
