"""CPU emulation of GPU features: CUDA graph capture and replay, and FlashAttention's documented result."""

from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_HOST_SYNC_OPERATORS = ("item", "is_nonzero", "_local_scalar_dense", "nonzero", "equal", "lift_fresh")


class GraphRecorder(TorchDispatchMode):
    """Replays the captured operators on the captured tensors, so that no Python state can change a result."""

    def capture(self, function):
        """Record the operators that `function` runs, and return a function that replays them."""
        calls = []
        self._calls = calls
        with self:
            function()

        def replay():
            replayed = {}  # by the id of the captured tensor
            for operator, arguments, result in calls:
                args, kwargs = tree_map(lambda x: replayed.get(id(x), x) if torch.is_tensor(x) else x, arguments)
                new_result = operator(*args, **kwargs)
                replayed.update(zip(map(id, tree_leaves(result)), tree_leaves(new_result), strict=True))

        return replay

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        has_bool_argument = any(getattr(argument, "dtype", None) == torch.bool for argument in tree_leaves(args))
        needs_host_sync = name in _HOST_SYNC_OPERATORS or (name.startswith("index") and has_bool_argument)
        assert not needs_host_sync, f"{operator} synchronizes with the host, which graph capture forbids"
        result = operator(*args, **(kwargs or {}))
        self._calls.append((operator, (args, kwargs or {}), result))
        return result


def emulate_varlen_attn(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, scale, window_size
):
    """Check the arguments of `varlen_attn`, and compute its result one sequence at a time."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert query.shape[1:] == key.shape[1:]
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(query), len(key))
    assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
    left_window, right_window = (torch.inf if size < 0 else size for size in window_size)
    outputs = []
    for query_bounds, key_bounds in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        q = query[slice(*query_bounds)]
        k = key[slice(*key_bounds)]
        v = value[slice(*key_bounds)]
        key_offsets = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]  # from each query
        is_masked = (key_offsets < -left_window) | (key_offsets > right_window)
        scores = torch.einsum("qhd,khd->hqk", q, k).mul(scale).masked_fill(is_masked, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that this thread launches, views included."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **(kwargs or {}))
