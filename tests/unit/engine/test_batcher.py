import asyncio
import math
import random
import threading
import time

import numpy as np
import pytest
import torch

from deployments.common.errors import OverloadedError, ServiceError
from deployments.config.base import CheckpointConfig
from deployments.engine.device import Device
from deployments.engine.encode.batcher import Batcher, check_finite
from deployments.engine.threads import AdaptiveThreadPool
from deployments.engine.tokenizer import TokenizedInput

BATCH_TOKENS = 100
RAISING_TOKEN = -1
NAN_TOKEN = -2


class SumBackend:
    """Returns the sum of each sequence's ids. `forward` blocks until `unblocked` is set."""

    def __init__(self, max_batch_tokens=10**6, **config_options):
        self.batches = []
        self.unblocked = threading.Event()
        self.max_batch_tokens = max_batch_tokens
        config = CheckpointConfig(model="sums", batch_tokens=BATCH_TOKENS, **config_options)
        self.batcher = Batcher(self, config, Device(1), max_length=1000)

    def forward(self, batch):
        self.unblocked.wait()
        self.batches.append([sequence.ids for sequence in batch])
        token_ids = [token_id for sequence in batch for token_id in sequence.ids]
        if len(token_ids) > self.max_batch_tokens or RAISING_TOKEN in token_ids:
            raise torch.OutOfMemoryError
        return np.array([[np.nan if NAN_TOKEN in token_ids else sum(sequence.ids)] for sequence in batch])

    async def submit_request(self, sequences):
        """Return a task whose result is each sequence's sum, once the request has had time to reach the queue."""

        async def run_request():
            with self.batcher.admit_request([4 * len(token_ids) for token_ids in sequences]) as request:
                result = await self.batcher.run_request(request, list(map(TokenizedInput, sequences)))
            check_finite(result.outputs)
            return np.concatenate(result.outputs).tolist()

        task = asyncio.create_task(run_request())
        await asyncio.sleep(0.02)
        return task


@pytest.mark.parametrize("seed", range(5))
async def test_outputs_preserve_order_and_batches_respect_budget(seed):
    generator = random.Random(seed)
    backend = SumBackend()
    requests = [
        [[generator.randrange(99)] * generator.randint(1, 130) for _ in range(generator.randint(1, 20))]
        for _ in range(6)
    ]
    tasks = [await backend.submit_request(sequences) for sequences in requests]
    backend.unblocked.set()
    assert await asyncio.gather(*tasks) == [list(map(sum, sequences)) for sequences in requests]
    assert all(len(batch) == 1 or sum(map(len, batch)) <= BATCH_TOKENS for batch in backend.batches)
    assert sum(map(len, backend.batches)) == sum(map(len, requests)) > len(backend.batches)


async def test_bulk_request_does_not_starve_others_and_cancellation_drops_work():
    backend = SumBackend()
    bulk_task = await backend.submit_request([[1] * 25] * 400)
    small_task = await backend.submit_request([[7]])
    backend.unblocked.set()
    assert await small_task == [7]
    assert [7] in backend.batches[1]

    backend.unblocked.clear()
    cancelled_task = await backend.submit_request([[2] * 25] * 400)
    cancelled_task.cancel()
    await asyncio.sleep(0.02)
    backend.unblocked.set()
    await bulk_task
    assert sum(token_ids[0] == 2 for batch in backend.batches for token_ids in batch) <= 4
    assert backend.batcher.get_occupancy() == {"requests": 0}


async def test_small_request_does_not_wait_for_full_batch():
    backend = SumBackend()
    bulk_task = await backend.submit_request([[1] * 10] * 50)
    small_task = await backend.submit_request([[7], [8]])
    backend.unblocked.set()
    await asyncio.gather(bulk_task, small_task)
    assert list(map(len, backend.batches[:3])) == [10, 4, 10]


async def test_failed_batch_is_bisected_to_isolate_input():
    backend = SumBackend(max_batch_tokens=30)
    requests = [[[0]], [[1] * 20] * 3, [[5], [RAISING_TOKEN]], [[NAN_TOKEN]], [[3]]]
    tasks = [await backend.submit_request(sequences) for sequences in requests]
    backend.unblocked.set()
    _, large_result, forward_error, nan_error, valid_result = await asyncio.gather(*tasks, return_exceptions=True)
    assert large_result == [20] * 3
    assert valid_result == [3]
    assert backend.batcher.needs_health_probe
    assert isinstance(forward_error, ServiceError)
    assert "input 1" in str(forward_error)
    assert "non-finite" in str(nan_error)


async def test_overload_is_rejected_and_stuck_worker_fails_health_check():
    backend = SumBackend(queue_s=0.2, stuck_after_s=0.01)
    bulk_task = await backend.submit_request([[1] * 100] * 500)
    rejected_task = await backend.submit_request([[1] * 100] * 500)
    small_task = await backend.submit_request([[1]])
    with pytest.raises(RuntimeError, match="forward pass"):
        backend.batcher.check_health()
    backend.unblocked.set()
    assert len(await bulk_task) == 500
    assert await small_task == [1]
    assert isinstance(rejected_task.exception(), OverloadedError)

    backend.batcher.close()
    with pytest.raises(RuntimeError, match="died"):
        backend.batcher.check_health()


def test_thread_pool_shrinks_under_contention_and_recovers(monkeypatch):
    original_thread_count = torch.get_num_threads()
    adaptive_pool = AdaptiveThreadPool(8, adaptive=True)
    fixed_pool = AdaptiveThreadPool(8, adaptive=False)
    for used_cores, expected_thread_count in [(7.5, 8), (4.2, 4), (3.9, 4)]:
        for pool in (fixed_pool, adaptive_pool):
            pool.restore_threads_if_due()
            pool.record_step(wall_s=0.2, cpu_s=0.2 * used_cores)
        assert adaptive_pool.thread_count == expected_thread_count
        assert fixed_pool.thread_count == 8
    monkeypatch.setattr(time, "monotonic", lambda: math.inf)
    adaptive_pool.restore_threads_if_due()
    assert torch.get_num_threads() == 8
    torch.set_num_threads(original_thread_count)
