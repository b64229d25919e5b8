"""Compare the throughput of several implementations, and measure the hardware's peak rates."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

# Restores Ray's default interval, which the tests' `Cluster` shortens.
PRODUCTION_ENVIRONMENT = {"RAY_metrics_report_interval_ms": "10000"}


class Measurement(NamedTuple):
    """The result of a runner that times only a part of its call."""

    item_count: float
    duration_s: float


def compare_throughput(
    label: str, unit: str, runners: dict, peak_rate: float | None = None, round_count: int = 5
) -> None:
    """Run the `runners` alternately. Print each one's median rate, and the first one's speedup over the others.

    A runner takes the round's index, and returns the number of items that it processed or a `Measurement`.
    Round 0 is an additional warm-up round.
    """
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for round_index in range(round_count + 1):
        for name, runner in runners.items():
            time.sleep(0.05)  # let the previous runner's threads stop spin-waiting
            start_time = time.perf_counter()
            result = runner(round_index)
            if not isinstance(result, Measurement):
                result = Measurement(result, time.perf_counter() - start_time)
            rates[name].append(result.item_count / result.duration_s)

    median_rates = [(name, statistics.median(round_rates[1:])) for name, round_rates in rates.items()]
    _, first_rate = median_rates[0]
    comparisons = [f"{name} {rate:.4g} ({first_rate / rate:.2f}x)" for name, rate in median_rates[1:]]
    if peak_rate:
        comparisons.append(f"ceiling {peak_rate:.0f} ({first_rate / peak_rate:.0%})")
    print(f"{label}: {first_rate:.4g} {unit}; {'; '.join(comparisons)}", flush=True)


def measure_peak_flops(device: str = "cpu", dtype: torch.dtype = torch.float32) -> float:
    """Return the FLOP/s of torch's fastest matrix product. On a CPU, try both BLAS and oneDNN."""
    size = 1536 if device == "cpu" else 8192
    inputs, weight = torch.randn(2, size, size, device=device, dtype=dtype)
    duration_s = _measure_min_duration(lambda: inputs @ weight)
    if device == "cpu" and torch.backends.mkldnn.is_available():
        packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        onednn_duration_s = _measure_min_duration(
            lambda: torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, None, "none", [], "")
        )
        duration_s = min(duration_s, onednn_duration_s)
    return 2 * size**3 / duration_s


def measure_memory_bandwidth(device: str) -> float:
    """Return the bytes per second that a large tensor copy reads and writes."""
    source = torch.ones(2**26 if device == "cpu" else 2**28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _measure_min_duration(lambda: target.copy_(source))


def _measure_min_duration(operation: Callable[[], torch.Tensor]) -> float:
    """Return the shortest duration, in seconds, of 20 calls of `operation`."""
    durations = []
    for _ in range(20):
        start_time = time.perf_counter()
        if operation().is_cuda:
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations)
