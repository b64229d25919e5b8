"""Estimates how many calibration rows two certificates share, without either one listing its rows.

A sketch is the sum of one pseudo-random vector of 512 signs for each row (an AMS sketch). The vectors of different
rows are nearly orthogonal, so the dot product of two sketches counts the rows that they have in common.
"""

import hashlib
from collections.abc import Iterable

import numpy as np


def compute_sketch(row_names: Iterable[str]) -> str:
    """Return the AMS sketch of the set of `row_names`, as 512 space-separated integers."""
    hashes = np.frombuffer(b"".join(hashlib.sha512(name.encode()).digest() for name in set(row_names)), np.uint8)
    bits = np.unpackbits(hashes).reshape(-1, 512)
    return " ".join(map(str, 2 * bits.sum(0, dtype=np.int64) - len(bits)))


def estimate_overlap(new_sketch: str, old_sketch: str) -> float:
    """Return the fraction of the new sketch's rows that the old one has. For equal sizes the error is about 0.05."""
    new_vector = np.array(new_sketch.split(), dtype=float)
    old_vector = np.array(old_sketch.split(), dtype=float)
    return float(np.clip(new_vector @ old_vector / max(new_vector @ new_vector, 1), 0, 1))
