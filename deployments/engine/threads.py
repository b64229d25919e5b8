"""Reduces a model's thread count while other processes compete for the node's cores.

OpenMP threads spin at barriers. That is fastest when each thread has a core, and several times slower than a smaller
pool when the cores are oversubscribed.
"""

import time

import torch

_WINDOW_S = 0.2  # the step time over which CPU time is compared with wall time
# The pool shrinks when its thread count exceeds the cores that it gets by both of these amounts. The router and Ray's
# own processes use less than that.
_MAX_CORE_DEFICIT = 0.8
_MAX_CORE_DEFICIT_FRACTION = 0.2
_BACKOFF_WINDOWS = 10  # before the full thread count is tried again


class AdaptiveThreadPool:
    """Adapts torch's thread count. Use it from one thread only, because OpenMP's thread count is thread-local."""

    def __init__(self, thread_count: int, adaptive: bool) -> None:
        self._max_thread_count = thread_count
        self._adaptive = adaptive
        self._retry_time = 0.0
        self._set_thread_count(thread_count)

    def restore_threads_if_due(self) -> None:
        """Return to the full thread count if the backoff has expired. Call this before each step."""
        if self.thread_count < self._max_thread_count and time.monotonic() > self._retry_time:
            self._set_thread_count(self._max_thread_count)

    def record_step(self, wall_s: float, cpu_s: float) -> None:
        """Add a step's times to the measurement window. When that is full, shrink the pool if it lacked cores."""
        self._wall_s += wall_s
        self._cpu_s += cpu_s
        if self._wall_s < _WINDOW_S:
            return
        used_cores = self._cpu_s / self._wall_s
        max_deficit = max(_MAX_CORE_DEFICIT, _MAX_CORE_DEFICIT_FRACTION * self.thread_count)
        if self._adaptive and self.thread_count > 1 and self.thread_count - used_cores > max_deficit:
            self._retry_time = time.monotonic() + _BACKOFF_WINDOWS * min(self._wall_s, 1)
            self._set_thread_count(max(int(used_cores), 1))
        self._reset_window()

    def _set_thread_count(self, thread_count: int) -> None:
        self.thread_count = thread_count
        torch.set_num_threads(thread_count)
        self._reset_window()

    def _reset_window(self) -> None:
        self._wall_s = 0.0
        self._cpu_s = 0.0
