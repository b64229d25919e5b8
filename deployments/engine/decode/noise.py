"""Random numbers that depend only on a key. A lookup costs one copy, and is the same on every device."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_NUM_OFFSETS = 1 << 22


class Noise:
    """One long table of independent random values. A key's hash selects a window of `width` values from it."""

    def __init__(self, name: str, width: int, convert: Callable[[Tensor], Tensor]) -> None:
        """`name` seeds the table, so changing it changes seeded output.

        `convert` maps random 31-bit integers to the table's values, on the table's device.
        """
        self._name = name
        num_values = _NUM_OFFSETS + width
        self.ones_offset = num_values  # the offset of an extra window that holds only ones
        bits = np.random.PCG64(list(name.encode())).random_raw(num_values) >> 33
        values = convert(torch.from_numpy(bits.astype(np.int32)))
        self.windows = torch.cat((values, values.new_ones(width))).unfold(0, width, 1)  # (offsets, width)

    def get_offset(self, key: tuple[int, ...]) -> int:
        """Return the row of `windows` that `key` hashes to."""
        digest = hashlib.blake2b(f"{self._name}{key}".encode(), digest_size=4).digest()
        return int.from_bytes(digest) % _NUM_OFFSETS
