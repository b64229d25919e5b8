"""Dynamic batching of all waiting requests under a token budget. There is no timer, so an idle model starts at once."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import numpy as np

from deployments.common.errors import ServiceError, log_redacted_error
from deployments.config.base import CheckpointConfig
from deployments.engine.device import Device
from deployments.engine.tokenizer import TokenizedInput
from deployments.engine.worker import Worker

# One output for each sequence: the rows of one array, or a list if their shapes differ.
SequenceOutputs = np.ndarray | list[np.ndarray]

_CHARACTERS_PER_TOKEN = 4
_ESTIMATED_SPECIAL_TOKENS = 2


class EncodeBackend(Protocol):
    """The model that a `Batcher` runs."""

    def forward(self, batch: list[TokenizedInput]) -> SequenceOutputs:
        """Return one output for each sequence of `batch`, which is sorted by increasing length."""


class BatcherResult(NamedTuple):
    outputs: list[np.ndarray]  # in the order of the request's sequences
    unbatched_indices: set[int]  # the sequences that had a forward pass to themselves


class BatcherRequest:
    """The state of one request, from its admission until its last output."""

    def __init__(self, estimated_token_count: int) -> None:
        self.remaining_token_count = estimated_token_count  # exact after `set_sequences`
        self.arrival_time = time.monotonic()
        self.unbatched = False
        self.sequences: list[TokenizedInput] = []
        self.waiting_indices: deque[int] = deque()
        self.future: Future[BatcherResult] = Future()
        self._outputs: dict[int, np.ndarray] = {}
        self._unbatched_indices: set[int] = set()

    def set_sequences(self, sequences: list[TokenizedInput], unbatched: bool) -> None:
        """Store the tokenized inputs, and queue their indices by increasing length."""
        lengths = [len(sequence) for sequence in sequences]
        self.sequences = sequences
        self.unbatched = unbatched
        self.remaining_token_count = sum(lengths)
        self.waiting_indices.extend(sorted(range(len(lengths)), key=lengths.__getitem__))

    def add_output(self, index: int, output: np.ndarray, batch_size: int) -> None:
        """Store the output of sequence `index`, and resolve `future` if it is the last one."""
        self._outputs[index] = output
        self.remaining_token_count -= len(self.sequences[index])
        if batch_size == 1:
            self._unbatched_indices.add(index)
        if len(self._outputs) == len(self.sequences):
            outputs = [output for _, output in sorted(self._outputs.items())]
            with suppress(InvalidStateError):  # cancelled, or already failed
                self.future.set_result(BatcherResult(outputs, self._unbatched_indices))

    def set_error(self, error: ServiceError) -> None:
        """Fail the request, unless it is already finished or cancelled."""
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class _BatchEntry(NamedTuple):
    request: BatcherRequest
    sequence_index: int
    sequence: TokenizedInput


class Batcher(Worker):
    """Merges the sequences of concurrent requests into batches, and runs them on the worker thread.

    A caller enters `admit_request`, tokenizes its inputs, and awaits `run_request`.
    """

    def __init__(self, backend: EncodeBackend, config: CheckpointConfig, device: Device, max_length: int) -> None:
        self._forward = backend.forward
        self._max_length = max_length
        self._admitted_requests: set[BatcherRequest] = set()  # modified only on the event loop
        self._queue: deque[BatcherRequest] = deque()
        super().__init__(config, device, config.batch_tokens or device.batch_tokens)

    @contextmanager
    def admit_request(self, character_counts: Sequence[int]) -> Iterator[BatcherRequest]:
        """Reserve queue capacity for inputs of these lengths, or raise OverloadedError.

        Token counts are estimated from characters, so that an overloaded model rejects a request before tokenization.
        """
        token_count = sum(
            min(character_count // _CHARACTERS_PER_TOKEN + _ESTIMATED_SPECIAL_TOKENS, self._max_length)
            for character_count in character_counts
        )
        self._check_queue_capacity(token_count, (other.remaining_token_count for other in self._admitted_requests))
        request = BatcherRequest(token_count)
        self._admitted_requests.add(request)
        try:
            yield request
        finally:
            self._admitted_requests.remove(request)

    async def run_request(
        self, request: BatcherRequest, sequences: list[TokenizedInput], *, unbatched: bool = False
    ) -> BatcherResult:
        """Queue the sequences of an admitted request and wait for their outputs.

        With `unbatched`, each sequence gets its own forward pass. Cancellation drops those that have not yet run.
        """
        if not sequences:
            return BatcherResult([], set())
        request.set_sequences(sequences, unbatched)
        with self._queue_condition:
            self._queue.append(request)
            self._queue_condition.notify()
        return await asyncio.wrap_future(request.future)

    def get_occupancy(self) -> dict[str, int]:
        return {"requests": len(self._admitted_requests)}

    def _has_work(self) -> bool:
        return bool(self._queue)

    def _step(self) -> int:
        with self._queue_condition:
            batch = self._schedule_batch()
        if batch:
            self._execute_batch(sorted(batch, key=lambda entry: len(entry.sequence)))
        return sum(len(entry.sequence) for entry in batch)

    def _fail_all(self, error: ServiceError) -> None:
        for request in list(self._admitted_requests):
            request.set_error(error)

    def _schedule_batch(self) -> list[_BatchEntry]:
        """Dequeue and return the next batch: up to `step_tokens` tokens, or one longer or `unbatched` sequence.

        Requests contribute sequences round-robin, so that a bulk request cannot starve a small one.
        """
        batch: list[_BatchEntry] = []
        token_budget = self.step_tokens
        scheduled_requests: set[BatcherRequest] = set()
        completes_request = False
        while self._queue:
            request = self._queue[0]
            if request.future.done():
                self._queue.popleft()
                continue
            sequence = request.sequences[request.waiting_indices[0]]
            is_in_batch = request in scheduled_requests
            token_budget -= len(sequence) - (sequence.shared_prefix_length if is_in_batch else 0)
            if batch and (token_budget < 0 or request.unbatched or batch[0].request.unbatched):
                break  # this request is first in the next batch
            if completes_request and is_in_batch and request.remaining_token_count > self.step_tokens:
                break  # do not delay a fully scheduled request to fill the batch from a bulk request
            if len(request.waiting_indices) == len(request.sequences):
                self._record_queue_time(request.arrival_time)
            self._queue.popleft()
            scheduled_requests.add(request)
            batch.append(_BatchEntry(request, request.waiting_indices.popleft(), sequence))
            if request.waiting_indices:
                self._queue.append(request)
            else:
                completes_request = True
        return batch

    def _execute_batch(self, batch: list[_BatchEntry]) -> None:
        """Run the batch and store its outputs. On an exception or a non-finite output, bisect to isolate the input.

        In a batch of one, an exception fails the request, and a non-finite output is stored for the caller to check.
        """
        try:
            outputs = self._forward([entry.sequence for entry in batch])
            if len(batch) == 1 or _find_non_finite_output(outputs) is None:
                for entry, output in zip(batch, outputs, strict=True):
                    entry.request.add_output(entry.sequence_index, output, len(batch))
                return
        except Exception as error:
            if len(batch) == 1:
                self._fail_entry(batch[0], error)
                return
        middle = len(batch) // 2
        self._execute_batch(batch[:middle])
        self._execute_batch(batch[middle:])

    def _fail_entry(self, entry: _BatchEntry, error: Exception) -> None:
        """Fail the request of a sequence that raised `error` in a batch of one, and set `needs_health_probe`."""
        self.needs_health_probe = True
        log_redacted_error("A forward pass failed", error)
        message = f"the model failed on input {entry.sequence_index} ({type(error).__name__})"
        entry.request.set_error(ServiceError(message))


def check_finite(outputs: SequenceOutputs) -> None:
    """Raise ServiceError if the output of any input contains NaN or infinity."""
    index = _find_non_finite_output(outputs)
    if index is not None:
        raise ServiceError(f"the model returned a non-finite output for input {index}")


def _find_non_finite_output(outputs: SequenceOutputs) -> int | None:
    """Return the index of the first output that contains NaN or infinity, or None."""
    if isinstance(outputs, np.ndarray) and np.isfinite(outputs).all():
        return None
    return next((index for index, output in enumerate(outputs) if not np.isfinite(output).all()), None)
