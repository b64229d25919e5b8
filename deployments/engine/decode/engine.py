"""Continuous batching: requests are added and removed between steps, and each step is one forward pass over all."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

import torch

from deployments.common.errors import OverloadedError, ServiceError, log_redacted_error
from deployments.config.models.generator import GeneratorConfig
from deployments.engine.attention.paged import BLOCK_SIZE
from deployments.engine.decode.acceptance import (
    append_sampled_token,
    get_sampling_rows,
    record_prompt_logprobs,
    sample_rows,
)
from deployments.engine.decode.cache.block_pool import BlockPool
from deployments.engine.decode.cache.kv_cache import KvCache
from deployments.engine.decode.runner import ModelRunner
from deployments.engine.decode.scheduler import ScheduledBatch, Scheduler
from deployments.engine.decode.sequence import Sequence
from deployments.engine.decode.speculation import SpeculationBudget
from deployments.engine.device import Device
from deployments.engine.networks.llama import LlamaLike
from deployments.engine.worker import Worker
from deployments.schemas.generation.output import Delta, merge_deltas

Event = Delta | ServiceError
_STREAM_INTERVAL_S = 0.05  # each message costs the replica and the router about a millisecond of CPU


class DecodeEngine(Worker):
    def __init__(self, model: LlamaLike, config: GeneratorConfig, device: Device) -> None:
        cache = KvCache(model, config.kv_cache_mb * 2**20)
        block_pool = BlockPool(cache.num_blocks, config.prefix_cache)
        max_num_batched_tokens = config.batch_tokens or device.batch_tokens // 4
        speculation = None
        if config.speculation:
            speculation = SpeculationBudget(device.memory_bound_token_count, _measure_token_cost(model, device))
        self._scheduler = Scheduler(block_pool, config.max_streams, max_num_batched_tokens, speculation)
        self.capacity_tokens = self._scheduler.capacity_tokens
        self._runner = ModelRunner(model, cache, config.dropout, device)
        super().__init__(config, device, max_num_batched_tokens)

    def get_occupancy(self) -> dict[str, int]:
        """Return the number of running sequences, and of tokens in their blocks. Evictable blocks do not count."""
        with self._queue_condition:
            used_tokens = self.capacity_tokens - self._scheduler.block_pool.num_available_blocks * BLOCK_SIZE
            return {"streams": len(self._scheduler.running), "cached_tokens": used_tokens}

    async def stream(
        self, seqs: list[Sequence], interval_s: float = _STREAM_INTERVAL_S
    ) -> AsyncGenerator[list[Delta], None]:
        """Generate `seqs` and yield their new text: the first immediately, and then at most once per `interval_s`.

        Closing the generator, for any reason, frees the sequences before the next step.
        """
        loop = asyncio.get_running_loop()
        events = deque[Event]()
        events_ready = asyncio.Event()
        next_flush_time = time.monotonic() if interval_s < math.inf else math.inf

        def emit_event(event: Event) -> None:
            """Queue `event`, from the worker thread. Wake the event loop for a final event, or after `interval_s`."""
            nonlocal next_flush_time
            events.append(event)
            is_final = isinstance(event, ServiceError) or event.finish_reason
            if (is_final or time.monotonic() >= next_flush_time) and not loop.is_closed():
                next_flush_time = time.monotonic() + interval_s
                loop.call_soon_threadsafe(events_ready.set)

        for index, seq in enumerate(seqs):
            seq.index = index
            seq.emit = emit_event
        self._submit(seqs)
        try:
            num_unfinished = len(seqs)
            while num_unfinished:
                await events_ready.wait()
                events_ready.clear()
                deltas = merge_deltas([_unwrap_event(events.popleft()) for _ in range(len(events))])
                if deltas:
                    num_unfinished -= sum(delta.finish_reason is not None for delta in deltas)
                    yield deltas
        finally:
            for seq in seqs:
                seq.finished = True

    async def complete(self, seqs: list[Sequence]) -> list[Delta]:
        """Generate `seqs`, and return one delta for each with all its text. The event loop wakes only as each ends."""
        async with aclosing(self.stream(seqs, math.inf)) as stream:
            return merge_deltas([delta async for deltas in stream for delta in deltas])

    def _submit(self, seqs: list[Sequence]) -> None:
        """Queue `seqs` as one request. Raise OverloadedError if its estimated queue time exceeds `queue_s`."""
        with self._queue_condition:
            if not self._scheduler.can_admit_immediately(seqs):
                num_tokens = sum(seq.estimated_remaining_tokens for seq in seqs)
                self._check_queue_capacity(num_tokens, self._scheduler.estimate_remaining_tokens())
            self._scheduler.add_request(seqs)
            self._queue_condition.notify()

    def _has_work(self) -> bool:
        return self._scheduler.has_requests()

    def _step(self) -> int:
        """Schedule and run one batch, and return its number of tokens."""
        queue_s = self._config.queue_s
        with self._queue_condition:
            scheduled = self._scheduler.schedule()
            for seq in self._scheduler.get_unstarted_seqs(arrived_before=time.monotonic() - queue_s):
                seq.fail(OverloadedError(f"request was not scheduled within queue_s={queue_s:g}"))
        if not scheduled:
            return 0
        for seq, _ in scheduled:
            if seq.arrival_time is not None:
                self._record_queue_time(seq.arrival_time)
                seq.arrival_time = None
        for batch in self._runner.split_batch(scheduled):
            self._run_batch(batch)
        return sum(num_tokens for _, num_tokens in scheduled)

    def _fail_all(self, error: ServiceError) -> None:
        with self._queue_condition:
            for seq in self._scheduler.seqs:
                seq.fail(error)

    def _run_batch(self, batch: ScheduledBatch) -> None:
        """Run `batch`. If it fails, bisect it to isolate the failing sequence: rewriting KV cache slots is safe."""
        # Retry outside the `except` block: its traceback holds the failed pass's tensors, and so their GPU memory.
        if self._try_batch(batch):
            return
        if len(batch) == 1:
            [(seq, _)] = batch
            self.needs_health_probe = True
            seq.fail(ServiceError("the model failed on this prompt"))
            return
        middle = len(batch) // 2
        self._run_batch(batch[:middle])
        self._run_batch(batch[middle:])

    def _try_batch(self, batch: ScheduledBatch) -> bool:
        """Run the forward pass, append the sampled tokens and return True.

        If the pass or the sampling raises, log the error and return False, with no sequence advanced.
        """
        try:
            logits = self._runner.compute_logits(batch).float()
            logits_rows = get_sampling_rows(batch)
            record_prompt_logprobs(logits, batch)
            samples = sample_rows(logits, logits_rows)
        except Exception as error:
            log_redacted_error("A decode step failed", error)
            return False
        for seq, num_tokens in batch:
            seq.num_computed_tokens += num_tokens - len(seq.draft_ids)
        while samples:
            logits_rows = {}
            for sample in samples:
                if append_sampled_token(sample):  # True: it matched the draft token, so the next row is valid too
                    logits_rows[sample.seq] = sample.logits_row + 1
            samples = sample_rows(logits, logits_rows)
        return True


@torch.inference_mode()
def _measure_token_cost(model: LlamaLike, device: Device) -> float:
    """Return the time that one more token adds to a step, as a fraction of a one-token step.

    Only the layers' largest matrix products are timed.
    """

    def time_projections(num_tokens: int) -> float:
        hidden_states = torch.ones(num_tokens, model.config.hidden_size, dtype=model.dtype, device=model.device)
        start_time = time.perf_counter()
        outputs = [layer.gate_up_proj(hidden_states) for layer in model.layers if layer.device == model.device]
        outputs[-1].cpu()  # synchronizes with the GPU
        return time.perf_counter() - start_time

    num_tokens = device.memory_bound_token_count
    single_token_s = min(time_projections(1) for _ in range(3))
    multi_token_s = min(time_projections(num_tokens) for _ in range(3))
    return (multi_token_s / single_token_s - 1) / (num_tokens - 1)


def _unwrap_event(event: Event) -> Delta:
    """Return `event` if it is a delta, and raise it if it is an error."""
    if isinstance(event, ServiceError):
        raise event
    return event
