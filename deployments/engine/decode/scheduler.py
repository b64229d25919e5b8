"""Chooses which sequences run in the next step, and how many tokens of each, within the KV cache's capacity."""

import time
from collections import deque
from dataclasses import dataclass, field

from deployments.engine.attention.paged import BLOCK_SIZE
from deployments.engine.decode.cache.block_pool import BlockPool, get_next_block_hash
from deployments.engine.decode.sequence import Sequence
from deployments.engine.decode.speculation import SpeculationBudget

MAX_DECODE_TOKENS = 16  # per sequence: a decode step may include grammar-forced tokens and draft tokens
_MAX_PROMPT_LOGPROB_TOKENS = 128  # per step, since each needs a row of logits
ScheduledBatch = list[tuple[Sequence, int]]  # each sequence, with its number of tokens to compute


@dataclass(eq=False)
class _Request:
    waiting: deque[Sequence]
    running: list[Sequence] = field(default_factory=list)
    arrival_time: float = field(default_factory=time.monotonic)
    started: bool = False  # at least one of its sequences has been admitted

    @property
    def seqs(self) -> list[Sequence]:
        return [*self.running, *self.waiting]


class Scheduler:
    def __init__(
        self,
        block_pool: BlockPool,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        speculation: SpeculationBudget | None = None,
    ) -> None:
        self.block_pool = block_pool
        self.capacity_tokens = block_pool.num_blocks * BLOCK_SIZE
        self._max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._speculation = speculation
        self._requests: list[_Request] = []  # oldest first

    @property
    def running(self) -> list[Sequence]:
        return [seq for request in self._requests for seq in request.running]

    @property
    def seqs(self) -> list[Sequence]:
        """All running and waiting sequences."""
        return [seq for request in self._requests for seq in request.seqs]

    @property
    def num_unreserved_tokens(self) -> int:
        return self.capacity_tokens - sum(seq.num_reserved_tokens for seq in self.running)

    def has_requests(self) -> bool:
        return bool(self._requests)

    def get_unstarted_seqs(self, arrived_before: float) -> list[Sequence]:
        """Return the sequences of each request that arrived before `arrived_before` and has had none admitted."""
        unstarted = [request for request in self._requests if not request.started]
        return [seq for request in unstarted if request.arrival_time < arrived_before for seq in request.waiting]

    def can_admit_immediately(self, new_seqs: list[Sequence]) -> bool:
        """Return whether `new_seqs` and all current sequences fit within `max_num_seqs` and the KV cache."""
        seqs = new_seqs + self.seqs
        return len(seqs) <= self._max_num_seqs and sum(map(_count_tokens_to_reserve, seqs)) <= self.capacity_tokens

    def estimate_remaining_tokens(self) -> list[int]:
        """Return the estimated number of tokens that each request has yet to compute."""
        return [sum(seq.estimated_remaining_tokens for seq in request.seqs) for request in self._requests]

    def add_request(self, seqs: list[Sequence]) -> None:
        self._requests.append(_Request(deque(seqs)))

    def schedule(self) -> ScheduledBatch:
        """Return the next step's batch, decodes before prefills, with KV cache blocks allocated for its tokens.

        This also frees finished sequences, admits waiting ones, and preempts running ones if necessary.
        """
        for seq in self.running:
            self.block_pool.cache_full_blocks(seq)
        self._free_finished_seqs()
        self._extend_reservations()
        self._admit_waiting_seqs()
        for seq in self.running:
            self.block_pool.reuse_cached_blocks(seq)
            seq.draft_ids = []
        seqs = sorted(self.running, key=lambda seq: seq.num_uncomputed_tokens)
        decode_seqs = [seq for seq in seqs if seq.output_ids and seq.num_uncomputed_tokens <= MAX_DECODE_TOKENS]
        prefill_seqs = [seq for seq in seqs if seq not in decode_seqs]
        # Chunked prefill: use small chunks while any sequence is decoding, to bound its inter-token latency.
        token_budget = max(self._max_num_batched_tokens // 4, 1) if decode_seqs else self._max_num_batched_tokens
        prefills = _schedule_prefills(prefill_seqs, token_budget)
        if self._speculation and not prefills:
            self._schedule_draft_tokens(decode_seqs, self._speculation)
        scheduled = [(seq, seq.num_uncomputed_tokens + len(seq.draft_ids)) for seq in decode_seqs] + prefills
        for seq, num_tokens in scheduled:
            self.block_pool.allocate_blocks(seq, seq.num_computed_tokens + num_tokens)
        return scheduled

    def _schedule_draft_tokens(self, decode_seqs: list[Sequence], speculation: SpeculationBudget) -> None:
        """Fill the step with draft tokens, up to `speculation.max_step_tokens`, and reserve KV cache for them."""
        token_budget = speculation.max_step_tokens - sum(seq.num_uncomputed_tokens for seq in decode_seqs)
        for seq in decode_seqs:
            if token_budget <= 0 or seq.params.batch_invariant or seq.num_uncomputed_tokens != 1:
                continue
            cache_budget = seq.num_reserved_tokens + self.num_unreserved_tokens - len(seq)
            max_tokens = min(token_budget, MAX_DECODE_TOKENS - 1, cache_budget)
            seq.propose_draft_tokens(max_tokens, speculation.get_min_acceptance_rate(len(decode_seqs)))
            seq.num_reserved_tokens = max(seq.num_reserved_tokens, _count_tokens_to_reserve(seq, len(seq.draft_ids)))
            token_budget -= len(seq.draft_ids)

    def _free_finished_seqs(self) -> None:
        """Free the blocks of finished sequences, and remove the requests that have no sequence left."""
        for request in self._requests:
            for seq in [seq for seq in request.running if seq.finished]:
                request.running.remove(seq)
                self.block_pool.free_sequence(seq)
            while request.waiting and request.waiting[0].finished:
                request.waiting.popleft()
        self._requests = [request for request in self._requests if request.running or request.waiting]

    def _extend_reservations(self) -> None:
        """Reserve more KV cache for each sequence that has outgrown its reservation, preempting if necessary."""
        for seq in [seq for seq in self.running if len(seq) > seq.num_reserved_tokens]:
            required_tokens = _count_tokens_to_reserve(seq)
            # If `seq` itself is preempted, its reservation becomes 0.
            while seq.num_reserved_tokens and required_tokens - seq.num_reserved_tokens > self.num_unreserved_tokens:
                self._preempt(self._get_largest_request())
            if seq.num_reserved_tokens:
                seq.num_reserved_tokens = required_tokens

    def _admit_waiting_seqs(self) -> None:
        """Move waiting sequences to running while they fit, first from the request with the fewest running.

        A request that has at least two more running sequences than that one is preempted to free capacity.
        """
        while waiting_requests := [request for request in self._requests if request.waiting]:
            request = min(waiting_requests, key=lambda request: len(request.running))
            seq = request.waiting[0]
            while not self._can_admit(seq):
                largest_request = self._get_largest_request()
                if len(largest_request.running) <= len(request.running) + 1:
                    return
                self._preempt(largest_request)
            seq.num_reserved_tokens = _count_tokens_to_reserve(seq)
            request.started = True
            request.running.append(request.waiting.popleft())

    def _can_admit(self, new_seq: Sequence) -> bool:
        """Return whether `new_seq` fits within `max_num_seqs` and the KV cache, or no sequence is running.

        Every sequence's expected output is counted, since a later preemption would waste a prefill.
        """
        running = self.running
        if not running:
            return True
        expected_tokens = sum(_count_tokens_to_reserve(seq, seq.expected_new_tokens) for seq in [*running, new_seq])
        return len(running) < self._max_num_seqs and expected_tokens <= self.capacity_tokens

    def _get_largest_request(self) -> _Request:
        """Return the request with the most running sequences, and the newest of those that tie."""
        return max(reversed(self._requests), key=lambda request: len(request.running))

    def _preempt(self, request: _Request) -> None:
        """Free the request's last admitted sequence, and move it to the front of the request's waiting queue."""
        seq = request.running.pop()
        self.block_pool.free_sequence(seq)
        seq.was_preempted = True
        request.waiting.appendleft(seq)


def _schedule_prefills(seqs: list[Sequence], token_budget: int) -> ScheduledBatch:
    """Return prefill chunks of `seqs`, in order, with at most `token_budget` tokens in total.

    If several sequences need the same block next, only one is scheduled. The others then hit the prefix cache.
    """
    scheduled = []
    pending_hashes = set()
    for seq in seqs:
        if not token_budget:
            break
        block_hash = get_next_block_hash(seq)
        if block_hash in pending_hashes:
            continue
        if block_hash:
            pending_hashes.add(block_hash)
        num_tokens = min(seq.num_uncomputed_tokens, token_budget)
        if seq.needs_prompt_logprobs:
            scheduled.append((seq, min(num_tokens, _MAX_PROMPT_LOGPROB_TOKENS)))
            break
        scheduled.append((seq, num_tokens))
        token_budget -= num_tokens
    return scheduled


def _count_tokens_to_reserve(seq: Sequence, num_extra_tokens: int = 0) -> int:
    """Return `len(seq) + num_extra_tokens`, rounded up to a multiple of BLOCK_SIZE."""
    return -(-(len(seq) + num_extra_tokens) // BLOCK_SIZE) * BLOCK_SIZE
