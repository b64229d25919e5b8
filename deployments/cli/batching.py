"""Sizes the batches that the commands send, and splits those that the service rejects as too large."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from deployments.common.errors import ContextLengthError, RequestTooLargeError, ServiceError

Item = TypeVar("Item")
Result = TypeVar("Result")

MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 256
_TARGET_BATCH_S = 3  # bounds the work that a killed process loses


def adjust_batch_size(batch_size: int, duration_s: float) -> int:
    """Return the next batch size: double after a fast batch, and half after a slow one."""
    if duration_s < _TARGET_BATCH_S / 2:
        return min(2 * batch_size, _MAX_BATCH_SIZE)
    if duration_s > 2 * _TARGET_BATCH_S:
        return max(batch_size // 2, MIN_BATCH_SIZE)
    return batch_size


def send_with_bisection(
    batch: list[Item],
    send_batch: Callable[[list[Item]], Result],
    on_oversized_item: Callable[[Item, ServiceError], Result],
) -> Iterator[Result]:
    """Yield `send_batch(batch)`. If the batch is too large, recurse on its halves, down to `on_oversized_item`.

    The service rejects an oversized request before any model runs, so bisection costs no reference call.
    """
    try:
        yield send_batch(batch)
    except (ContextLengthError, RequestTooLargeError) as error:
        if len(batch) == 1:
            yield on_oversized_item(batch[0], error)
            return
        middle = len(batch) // 2
        yield from send_with_bisection(batch[:middle], send_batch, on_oversized_item)
        yield from send_with_bisection(batch[middle:], send_batch, on_oversized_item)
