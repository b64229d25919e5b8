"""The tensors of the paged KV cache. `block_pool.py` allocates their blocks to sequences."""

import torch

from deployments.common.errors import SetupError
from deployments.engine.attention.paged import BLOCK_SIZE, BlockLayout
from deployments.engine.networks.llama import LlamaLike


class KvCache:
    def __init__(self, model: LlamaLike, budget_bytes: float) -> None:
        self.layout = BlockLayout(model.num_heads, model.num_kv_heads)
        self.layer_bytes_per_token = 2 * model.num_kv_heads * model.head_size * model.dtype.itemsize
        num_tokens = int(budget_bytes / self.layer_bytes_per_token / len(model.layers))
        if num_tokens < BLOCK_SIZE:
            raise SetupError(f"kv_cache_mb holds only {num_tokens} tokens of this model; the minimum is {BLOCK_SIZE}")
        self.num_blocks = num_tokens // BLOCK_SIZE
        self.padding_block_id = self.num_blocks  # an extra block, which a CUDA graph's padding rows write to
        num_slots = (self.num_blocks + 1) * self.layout.slots_per_block
        # On a CPU, a block's memory becomes resident only when it is first written.
        self.layer_caches = [
            torch.empty(num_slots, model.head_size, dtype=model.dtype, device=layer.device) for layer in model.layers
        ]
