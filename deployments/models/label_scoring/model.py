"""A verifier's cheap stand-in model or its reference model: returns each prompt's label and logit margin."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn

import numpy as np

from deployments.common.errors import BadRequestError, StaleReplicaError
from deployments.config import hub
from deployments.config.models.verifier import LabelScorerConfig, VerifierConfig
from deployments.engine.device import Device
from deployments.engine.encode.batcher import Batcher
from deployments.engine.layers.linear import has_integer_layers
from deployments.engine.tokenizer import TokenizedInput
from deployments.models.batched import BatchedModel, TokenizedRequest
from deployments.models.label_scoring.batch_noise import BatchNoise
from deployments.models.label_scoring.fingerprint import build_probe_prompts, hash_tokenizer_files, hash_weight_files
from deployments.models.label_scoring.label_choice import LabelDecoder
from deployments.models.label_scoring.prompts import PromptEncoder
from deployments.models.label_scoring.scorer import LabelScorer
from deployments.models.label_scoring.yes_no import get_answer_ids
from deployments.schemas.generation.chat import TextMessage
from deployments.schemas.verification.fingerprint import ANY_TASK, LoadedModel, ModelFingerprint, hash_json
from deployments.schemas.verification.messages import (
    LabelPrediction,
    LabelScorerApi,
    MarginThresholds,
    PredictionBatch,
    Prompt,
)
from deployments.schemas.verification.task import TaskDefinition


class LabelScoringModel(BatchedModel, LabelScorerApi):
    def __init__(self, config: LabelScorerConfig, device: Device, verifier: VerifierConfig) -> None:
        super().__init__(config, device)
        self._verifier = verifier
        self._config = config
        self._encoder = PromptEncoder(self.model_directory, config, verifier)
        self._reference_encoder = _load_reference_encoder(config, verifier)
        self.tokenizer = self._encoder.tokenizer
        self.max_length = self._encoder.max_length

        self._tasks = verifier.get_yes_no_tasks()
        answers_by_task = {name: verifier.get_answers(name) for name in self._tasks}
        self._answer_ids_by_task = {
            name: get_answer_ids(self.tokenizer, answers.positive, answers.negative)
            for name, answers in answers_by_task.items()
        }
        # The token id of each column of the scorer's output for a YES/NO prompt.
        self._output_token_ids = sorted(set[int]().union(*self._answer_ids_by_task.values()))
        self._dtype = config.dtype or "float32"
        self._scorer = LabelScorer(
            self.model_directory, device, self._dtype, self._output_token_ids, config.quantization
        )
        self.network = self._scorer.network
        for name, answers in answers_by_task.items():
            description = f"{answers.positive!r} and {answers.negative!r}"
            probes = self._encode_answer_probes(name)
            self._scorer.check_answer_probability(probes, self._answer_ids_by_task[name], description)
        self._batch_noise = BatchNoise(config, has_integer_layers(self.network))
        self.loaded = LoadedModel(source=config.source, fingerprints={})
        self.worker = Batcher(self._scorer, config, device, self.max_length)

    async def probe(self) -> None:
        await self.score_prompts([Prompt(inputs="a")])

    async def warm_up(self) -> None:
        """Validate the configured labels, measure how batching changes the logits, and fingerprint the model."""
        await self.probe()
        for task in self._verifier.tasks.values():
            if task.labels:
                self._encoder.tokenize_labels(tuple(task.labels))  # raises for a label that cannot be tokenized
        if not self._batch_noise.is_negligible:
            probes = build_probe_prompts(ANY_TASK, [])
            unbatched_predictions, _ = await self._predict_labels(probes, None, unbatched=True)
            batched_predictions, _ = await self._predict_labels(probes, None, unbatched=False)
            self._batch_noise.calibrate_tolerance(unbatched_predictions, batched_predictions)
        await self._compute_fingerprints()

    async def score_prompts(
        self,
        prompts: list[Prompt],
        definitions: dict[str, TaskDefinition] | None = None,
        thresholds: list[MarginThresholds] | None = None,
    ) -> PredictionBatch:
        """Return each prompt's label and logit margin. `definitions` adds tasks to the configured ones.

        Without `thresholds`, the margins do not depend on batching. With them, prompts are batched, and those for
        which batch noise could change the decision or the threshold comparison are rerun unbatched.
        """
        has_noise = not self._batch_noise.is_negligible
        is_exact = thresholds is None or not has_noise
        predictions, batched_indices = await self._predict_labels(
            prompts, definitions, unbatched=is_exact and has_noise
        )
        rerun_indices = [
            index
            for index in sorted(batched_indices)
            if self._batch_noise.needs_unbatched_rerun(predictions[index], thresholds[index] if thresholds else {})
        ]
        if rerun_indices:
            rerun_prompts = [prompts[index] for index in rerun_indices]
            rerun_predictions, _ = await self._predict_labels(rerun_prompts, definitions, unbatched=True)
            for index, prediction in zip(rerun_indices, rerun_predictions, strict=True):
                self._batch_noise.update_tolerance(prediction, predictions[index])
                predictions[index] = prediction
        return PredictionBatch(predictions, self.loaded, is_exact)

    async def get_fingerprint(self, task: str) -> ModelFingerprint:
        """Return the file hashes and logit margins that identify this model for `task`, or raise StaleReplicaError."""
        return self.loaded.fingerprints.get(task) or _raise_unknown_task(task)

    async def describe(self) -> dict[str, str | int]:
        """Return the model's name, quantization, dtype, device and weight size."""
        info = await self.get_info()
        return {
            "model": self._config.model,
            "quantization": self._config.quantization,
            "dtype": info.dtype,
            "device": info.device,
            "weight_bytes": info.weight_bytes,
        }

    async def _predict_labels(
        self, prompts: list[Prompt], definitions: dict[str, TaskDefinition] | None, unbatched: bool
    ) -> tuple[list[LabelPrediction], set[int]]:
        """Return each prompt's prediction, and the indices of the prompts that shared a forward pass."""
        definitions = definitions or {}
        known_tasks = self._tasks | definitions
        tasks = [known_tasks.get(prompt.task or ANY_TASK) or _raise_unknown_task(prompt.task) for prompt in prompts]
        decoders = {
            index: LabelDecoder(task.labels, self._encoder.tokenize_labels(tuple(task.labels)))
            for index, task in enumerate(tasks)
            if task.labels
        }
        encoded_prompts: list[TokenizedInput] = []

        def build_sequences(indices: list[int]) -> TokenizedRequest:
            if not encoded_prompts:  # in the first round only
                encoded_prompts.extend(self._encode(prompts, tasks))
            sequences = []
            for index in indices:
                sequence = encoded_prompts[index]
                if decoder := decoders.get(index):
                    sequence = self._scorer.append_label_prefix(sequence, decoder.prefix_ids, decoder.candidate_ids)
                sequences.append(sequence)
            return TokenizedRequest(self._scorer.mark_shared_prefix(sequences))

        predictions = [LabelPrediction()] * len(prompts)
        batched_indices: set[int] = set()
        pending_indices = list(range(len(prompts)))
        while pending_indices:  # labels with a common prefix need one round for each branch point
            character_counts = [prompts[index].characters for index in pending_indices]
            tokenize = partial(build_sequences, pending_indices)
            _, result = await self._tokenize_and_run(character_counts, tokenize, unbatched=unbatched)
            for position, (index, logits) in enumerate(zip(pending_indices, result.outputs, strict=True)):
                if position not in result.unbatched_indices:
                    batched_indices.add(index)
                if index in decoders:
                    decoders[index].select_token(logits)
                else:
                    predictions[index] = self._predict_yes_no(logits, prompts[index].task or ANY_TASK, definitions)
            pending_indices = [index for index, decoder in decoders.items() if decoder.candidate_ids]
        for index, decoder in decoders.items():
            predictions[index] = decoder.get_prediction()
        return predictions, batched_indices

    def _predict_yes_no(
        self, logits: np.ndarray, task_name: str, definitions: dict[str, TaskDefinition]
    ) -> LabelPrediction:
        """Return YES or NO by the larger of the two answer tokens' logits, with their difference as the margin.

        A non-finite difference gives no decision. A task in `definitions` uses the default answer tokens.
        """
        positive_id, negative_id = self._answer_ids_by_task[ANY_TASK if task_name in definitions else task_name]
        positive_logit = float(logits[self._output_token_ids.index(positive_id)])
        negative_logit = float(logits[self._output_token_ids.index(negative_id)])
        return LabelPrediction.from_signed_margin(positive_logit - negative_logit)

    async def _compute_fingerprints(self) -> None:
        """Store in `loaded` each YES/NO task's model fingerprint: file hashes, and logit margins on fixed prompts."""
        weights_hash = await asyncio.to_thread(hash_weight_files, self.model_directory)
        tokenizer_hash = await asyncio.to_thread(hash_tokenizer_files, self.model_directory)
        for name, task in self._tasks.items():
            probe_results = await self.score_prompts(build_probe_prompts(name, task.fields))
            overrides = self._encoder.get_rendering_overrides(name, task)
            self.loaded.fingerprints[name] = ModelFingerprint(
                weights=weights_hash,
                tokenizer=hash_json([tokenizer_hash, overrides]) if overrides else tokenizer_hash,
                quantization=self._config.quantization,
                dtype=self._dtype,
                template=hash_json([task.template, task.chat]),
                answer_ids=self._answer_ids_by_task[name],
                probes=[round(margin, 5) for margin in probe_results.signed_margins],
            )

    def _encode_answer_probes(self, task_name: str) -> Iterator[list[int]]:
        """Yield the token ids of test prompts to which a usable model replies with one of the task's answers.

        The task's own template is included for a model that was fine-tuned to answer only that.
        """
        task = self._tasks[task_name]
        answers = self._verifier.get_answers(task_name)
        question = f"Is Paris the capital of France? Answer {answers.positive} or {answers.negative}."
        prompts = [Prompt(task=task_name, messages=[TextMessage(role="user", content=question)])]
        if task.fields:
            prompts += build_probe_prompts(task_name, task.fields)[-2:]
        for prompt in prompts:
            with suppress(BadRequestError):  # for example, max_length is below the question's length
                yield self._encoder.encode(prompt, task).ids

    def _encode(self, prompts: list[Prompt], tasks: list[TaskDefinition]) -> list[TokenizedInput]:
        """Tokenize each prompt.

        Raise BadRequestError, with the prompt's index, if this model or the reference model cannot accept one.
        """
        sequences = []
        for index, (prompt, task) in enumerate(zip(prompts, tasks, strict=True)):
            try:
                sequence = self._encoder.encode(prompt, task)
                if self._reference_encoder:  # an audit sends the same prompt to the reference model
                    self._reference_encoder.encode(prompt, task)
            except BadRequestError as error:
                raise error.add_item_index(index, len(prompts)) from None
            if not sequence:
                raise BadRequestError(f"prompt {index} has no tokens for this model")
            sequences.append(sequence)
        return sequences


def _load_reference_encoder(config: LabelScorerConfig, verifier: VerifierConfig) -> PromptEncoder | None:
    """Return the reference model's prompt encoder, with which to check that it too can accept each prompt.

    Return None if the reference model is remote, or has the same `model`, `revision` and `max_length` as `config`.
    """
    reference = verifier.reference
    if not isinstance(reference, LabelScorerConfig):
        return None
    if (reference.model, reference.revision, reference.max_length) == (
        config.model,
        config.revision,
        config.max_length,
    ):
        return None
    return PromptEncoder(hub.fetch_metadata_files(reference.model, reference.revision), reference, verifier)


def _raise_unknown_task(task_name: str | None) -> NoReturn:
    raise StaleReplicaError(f"its replica does not have the task {task_name} yet")
