"""Splits a batch into groups that each share one padded attention call. A typical batch is one group."""

from collections.abc import Sequence
from typing import NamedTuple

_MIN_COSTED_QUERIES = 64  # with fewer queries, attention is bound by reading the keys


class PaddingTolerance(NamedTuple):
    """A group's padded cost may be `factor` times its unpadded cost, plus `slack`. Cost is queries times keys."""

    factor: float
    slack: int


GPU_PADDING_TOLERANCE = PaddingTolerance(factor=4, slack=1 << 22)
CPU_PADDING_TOLERANCE = PaddingTolerance(factor=1.3, slack=1 << 15)


def group_rows(row_sizes: Sequence[tuple[int, int]], tolerance: PaddingTolerance, max_keys: int) -> list[list[int]]:
    """Return the row indices of each group, given each row's (query count, key count).

    A group of several rows holds at most `max_keys` keys, padding included.
    """
    groups: list[list[int]] = []
    unpadded_cost = max_query_count = max_key_count = 0  # of the last group
    for index in sorted(range(len(row_sizes)), key=lambda index: -row_sizes[index][1]):
        query_count, key_count = row_sizes[index]
        query_count = max(query_count, _MIN_COSTED_QUERIES)
        unpadded_cost += query_count * key_count
        max_query_count = max(max_query_count, query_count)
        padded_key_count = max_key_count * (len(groups[-1]) + 1) if groups else 0
        max_cost = tolerance.factor * unpadded_cost + tolerance.slack
        if not groups or padded_key_count > max_keys or padded_key_count * max_query_count > max_cost:
            groups.append([])
            unpadded_cost = query_count * key_count
            max_query_count = query_count
            max_key_count = key_count
        groups[-1].append(index)
    return groups
