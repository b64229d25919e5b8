"""The single thread that runs a model's forward passes. Its subclasses are the batcher and the decode engine."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

import torch

from deployments.common.errors import OverloadedError, ServiceError, log_redacted_error
from deployments.config.base import CheckpointConfig
from deployments.engine.device import Device
from deployments.engine.threads import AdaptiveThreadPool

_THROUGHPUT_DECAY = 0.9  # of the exponential moving average, at each step


class Observer(Protocol):
    """Receives a worker's metrics. Implemented by `serving.metrics.ReplicaMetrics`."""

    def record_step(self, tokens: int, fill: float) -> None: ...

    def record_queue_time(self, waited_s: float) -> None: ...


class Worker(ABC):
    def __init__(self, config: CheckpointConfig, device: Device, step_tokens: int) -> None:
        self.observer: Observer | None = None
        self.step_tokens = step_tokens
        self.needs_health_probe = (
            False  # set when an input fails in a batch of one, which can mean that the device is broken
        )
        self._config = config
        self._device = device
        self._queue_condition = threading.Condition()  # guards the subclass's queue
        self._closed = False
        self._step_start_time: float | None = None
        # Decayed sums, whose ratio estimates the throughput.
        self._recent_token_count = 1000.0
        self._recent_duration_s = 0.1
        self._thread = threading.Thread(target=self._run_loop, name="model", daemon=True)
        self._thread.start()

    @abstractmethod
    def get_occupancy(self) -> dict[str, int]:
        """Return the counts of resources that requests hold, by name, for the metrics. All are 0 when idle."""

    @abstractmethod
    def _has_work(self) -> bool: ...

    @abstractmethod
    def _step(self) -> int:
        """Schedule and run one batch, and return its token count."""

    @abstractmethod
    def _fail_all(self, error: ServiceError) -> None:
        """Fail every pending request with `error`."""

    def _run_loop(self) -> None:
        """Run steps while there is work, until `close` is called."""
        is_adaptive = not (self._device.gpus or self._config.needs_fixed_threads)
        thread_pool = AdaptiveThreadPool(self._device.threads, is_adaptive)
        with torch.inference_mode():
            while True:
                with self._queue_condition:
                    self._queue_condition.wait_for(lambda: self._closed or self._has_work())
                    if self._closed:
                        return
                try:
                    self._run_timed_step(thread_pool)
                except Exception as error:  # an engine bug, not attributable to one request
                    log_redacted_error("A step failed", error)
                    self._fail_all(ServiceError("the model's worker failed unexpectedly; see the replica's log"))
                self._step_start_time = None

    def _run_timed_step(self, thread_pool: AdaptiveThreadPool) -> None:
        """Run one step, and update the throughput estimate, the metrics and the thread count from its duration."""
        thread_pool.restore_threads_if_due()
        start_time = time.monotonic()
        start_cpu_time = time.process_time()
        self._step_start_time = start_time
        token_count = self._step()
        if token_count:
            self._recent_token_count = self._recent_token_count * _THROUGHPUT_DECAY + token_count
            self._recent_duration_s = self._recent_duration_s * _THROUGHPUT_DECAY + time.monotonic() - start_time
            if self.observer:
                self.observer.record_step(token_count, min(token_count / self.step_tokens, 1))
        thread_pool.record_step(time.monotonic() - start_time, time.process_time() - start_cpu_time)

    def _record_queue_time(self, arrival_time: float) -> None:
        """Report to the observer how long a request waited for its first step."""
        if self.observer:
            self.observer.record_queue_time(time.monotonic() - arrival_time)

    def _check_queue_capacity(self, token_count: int, queued_token_counts: Iterable[int]) -> None:
        """Raise OverloadedError if a request of `token_count` tokens would wait longer than `queue_s`.

        Scheduling is round-robin, so each queued request delays the new one by at most `token_count` tokens.
        """
        tokens_ahead = sum(min(queued_count, token_count) for queued_count in queued_token_counts)
        wait_s = tokens_ahead * self._recent_duration_s / self._recent_token_count
        if wait_s > self._config.queue_s:
            raise OverloadedError(f"the model is overloaded: the wait would exceed queue_s={self._config.queue_s:g}")

    def check_health(self) -> None:
        """Raise RuntimeError if the worker thread has died, or its current step has exceeded `stuck_after_s`."""
        start_time = self._step_start_time
        if not self._thread.is_alive():
            raise RuntimeError("the model's worker thread has died")
        if start_time is not None and time.monotonic() - start_time > self._config.stuck_after_s:
            raise RuntimeError(f"a forward pass has exceeded stuck_after_s={self._config.stuck_after_s:g}")

    def close(self) -> None:
        """Stop the worker thread after its current step, and wait for it."""
        with self._queue_condition:
            self._closed = True
            self._queue_condition.notify()
        self._thread.join()
