"""Allocates the KV cache's blocks, and keeps full blocks for later prompts with the same prefix: the prefix cache.

Only full blocks are shared, so `cached_tokens` does not let a caller recover another's prompt token by token.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict

from deployments.engine.attention.paged import BLOCK_SIZE
from deployments.engine.decode.sequence import Sequence


class BlockPool:
    def __init__(self, num_blocks: int, enable_prefix_caching: bool = True) -> None:
        self.num_blocks = num_blocks
        self._enable_prefix_caching = enable_prefix_caching
        self._free_blocks = list(reversed(range(num_blocks)))  # a stack, so that resident memory is reused first
        self._evictable_blocks = OrderedDict[int, None]()  # cached blocks with no references, in eviction order
        self._ref_counts = Counter[int]()
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    @property
    def num_available_blocks(self) -> int:
        return len(self._free_blocks) + len(self._evictable_blocks)

    def reuse_cached_blocks(self, seq: Sequence) -> None:
        """Add the cached blocks that continue `seq` to its block table, and count their tokens as computed."""
        while seq.num_computed_tokens % BLOCK_SIZE == 0:
            block_id = self._hash_to_block.get(get_next_block_hash(seq))
            if block_id is None:
                return
            self._evictable_blocks.pop(block_id, None)
            self._ref_counts[block_id] += 1
            seq.block_table.insert(seq.num_computed_tokens // BLOCK_SIZE, block_id)
            seq.num_computed_tokens += BLOCK_SIZE
            if not seq.was_preempted and not seq.output_ids:
                seq.num_cached_tokens += BLOCK_SIZE

    def allocate_blocks(self, seq: Sequence, num_tokens: int) -> None:
        """Extend the block table of `seq` to hold `num_tokens` tokens, evicting cached blocks if none is free.

        The scheduler reserves each sequence's tokens as if it shared none, so a block is always available.
        """
        while len(seq.block_table) * BLOCK_SIZE < num_tokens:
            if self._free_blocks:
                block_id = self._free_blocks.pop()
            else:
                block_id, _ = self._evictable_blocks.popitem(last=False)
            self._evict_block(block_id)
            self._ref_counts[block_id] = 1
            seq.block_table.append(block_id)

    def cache_full_blocks(self, seq: Sequence) -> None:
        """Add the blocks that `seq` has filled since the last call to the prefix cache."""
        if not self._enable_prefix_caching or not seq.params.uses_prefix_cache:
            return
        num_full_blocks = seq.num_computed_tokens // BLOCK_SIZE
        for index in range(seq.num_cached_blocks, num_full_blocks):
            block_id = seq.block_table[index]
            block_hash = _get_block_hash(seq, index)
            if block_hash not in self._hash_to_block and block_id not in self._block_to_hash:
                self._hash_to_block[block_hash] = block_id
                self._block_to_hash[block_id] = block_hash
        seq.num_cached_blocks = num_full_blocks

    def free_sequence(self, seq: Sequence) -> None:
        """Release the blocks of `seq` and reset its cache state.

        An unreferenced block becomes evictable if it is in the prefix cache, and otherwise free.
        """
        # A block is useless without its predecessors, so the last block is evicted first.
        for block_id in reversed(seq.block_table):
            if seq.has_non_finite_logits:
                self._evict_block(block_id)
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id] == 0:
                del self._ref_counts[block_id]
                if block_id in self._block_to_hash:
                    self._evictable_blocks[block_id] = None
                else:
                    self._free_blocks.append(block_id)
        seq.reset_cache_state()

    def _evict_block(self, block_id: int) -> None:
        """Remove the block from the prefix cache, if it is there."""
        if block_id in self._block_to_hash:
            del self._hash_to_block[self._block_to_hash.pop(block_id)]


def get_next_block_hash(seq: Sequence) -> bytes:
    """Return the hash of the first uncomputed block of `seq`, or b"" if that block may not come from the cache.

    A sequence always computes its last token, since the cache holds no logits.
    """
    index = seq.num_computed_tokens // BLOCK_SIZE
    can_reuse = seq.params.uses_prefix_cache and not seq.needs_prompt_logprobs and (index + 1) * BLOCK_SIZE < len(seq)
    return _get_block_hash(seq, index) if can_reuse else b""


def _get_block_hash(seq: Sequence, index: int) -> bytes:
    """Return the memoized hash of block `index`, which covers `cache_salt` and every token up to the block's end."""
    hashes = seq.block_hashes
    while len(hashes) <= index:
        parent_hash = hashes[-1] if hashes else hashlib.blake2b(seq.params.cache_salt.encode()).digest()
        token_ids = array("I", seq.get_token_ids(len(hashes) * BLOCK_SIZE, BLOCK_SIZE))
        hashes.append(hashlib.blake2b(parent_hash + token_ids.tobytes(), digest_size=32).digest())
    return hashes[index]
