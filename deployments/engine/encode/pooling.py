"""Reduces the token states of a batch to one vector for each sequence."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from deployments.engine.device import to_device
from deployments.engine.encode.runner import BatchLayout


def pool_states(token_states: Tensor, layout: BatchLayout, mode: str) -> Tensor:
    """Reduce (tokens, hidden) to (sequences, hidden). `mode` is cls, lasttoken, mean, max or sum."""
    device = token_states.device
    if mode == "lasttoken":
        return token_states[to_device(layout.last_token_indices, device)]
    first_indices = [
        start + sequence.pooling_offset for start, sequence in zip(layout.starts, layout.sequences, strict=True)
    ]
    if mode == "cls":
        return token_states[to_device(first_indices, device)]
    bags = [np.arange(first, last + 1) for first, last in zip(first_indices, layout.last_token_indices, strict=True)]
    token_indices = to_device(np.concatenate(bags), device)
    bag_offsets = to_device([0, *accumulate(map(len, bags[:-1]))], device)
    return torch.nn.functional.embedding_bag(token_indices, token_states, bag_offsets, mode=mode)
