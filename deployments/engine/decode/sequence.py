"""The state of one sequence that is being generated. Its output depends on no other state."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from deployments.common.errors import BadRequestError, ServiceError
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.engine.decode.grammar import Grammar
from deployments.engine.decode.speculation import PromptLookupProposer
from deployments.schemas.generation.output import Delta, ScoredToken

_EXPECTED_OUTPUT_TOKENS = 256


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0  # 0 is greedy
    top_p: float = 1
    top_k: int = 0  # 0 is no limit
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # stop tokens are masked until the output has this many tokens
    logprobs: int | None = None  # if set, return each output token's logprob, and this many top logprobs
    prompt_logprobs: bool = False  # return them for the prompt's tokens too, except the first
    dropout: bool = False
    seed: tuple[int, int] = (0, 0)  # the request's seed, and the index of this choice or MC pass
    cache_salt: str = ""
    batch_invariant: bool = False  # disables prefix caching and speculation, which change floating-point rounding

    @property
    def uses_prefix_cache(self) -> bool:
        return not (self.dropout or self.batch_invariant)


class Sequence:
    def __init__(
        self,
        prompt_ids: list[int],
        max_new_tokens: int,
        params: SamplingParams,
        stop_ids: frozenset[int],
        detokenizer: Detokenizer,
        grammar: Grammar | None = None,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.output_ids: list[int] = []
        self.draft_ids: list[int] = []  # speculative tokens that follow `output_ids` in this step
        self.max_new_tokens = max_new_tokens
        self.params = params
        self.stop_ids = stop_ids
        self._detokenizer = detokenizer
        self._grammar = grammar
        self._proposer = PromptLookupProposer()

        self.index = 0  # within its request
        self.emit: Callable[[Delta | ServiceError], None] = lambda _: None
        self.arrival_time: float | None = time.monotonic()  # None after its first step
        self.finished = False
        self.was_preempted = False
        self.has_non_finite_logits = False  # if so, its blocks may hold NaNs

        self.block_table: list[int] = []
        self.block_hashes: list[bytes] = []
        self.num_computed_tokens = 0  # tokens whose keys and values are in the KV cache
        self.num_reserved_tokens = 0  # KV cache capacity that the scheduler has reserved for it
        self.num_cached_tokens = 0  # prompt tokens that were prefix cache hits
        self.num_cached_blocks = 0  # blocks that `BlockPool.cache_full_blocks` has processed

        self._next_logprob_position = 1  # the first prompt token has no logprob
        self._pending_logprobs: list[ScoredToken] = []  # sent with the next delta

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @cached_property
    def matcher(self) -> Any:
        """This sequence's copy of the llguidance matcher, made on first use, or None if there is no grammar."""
        return self._grammar and self._grammar.matcher.deep_copy()

    @property
    def expected_new_tokens(self) -> int:
        """The estimated number of output tokens still to generate. Most outputs end well before `max_new_tokens`."""
        return max(min(self.max_new_tokens, _EXPECTED_OUTPUT_TOKENS) - len(self.output_ids), 0)

    @property
    def estimated_remaining_tokens(self) -> int:
        return 0 if self.finished else self.num_uncomputed_tokens + self.expected_new_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self) - self.num_computed_tokens

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether some of the requested prompt logprobs are still to be computed."""
        return self.params.prompt_logprobs and self._next_logprob_position < len(self.prompt_ids)

    def get_token_ids(self, start: int, count: int) -> list[int]:
        """Return up to `count` ids from position `start` of the concatenated prompt, output and draft tokens."""
        token_ids: list[int] = []
        for segment in (self.prompt_ids, self.output_ids, self.draft_ids):
            token_ids += segment[start : start + count - len(token_ids)]
            start = max(start - len(segment), 0)
        return token_ids

    def count_logits(self, num_scheduled_tokens: int) -> int:
        """Return how many of the `num_scheduled_tokens` tokens of this step need logits. Those are the last ones."""
        if self.needs_prompt_logprobs:
            return num_scheduled_tokens
        return max(num_scheduled_tokens - self.num_uncomputed_tokens + 1, 0)

    def propose_draft_tokens(self, max_tokens: int, min_acceptance_rate: float) -> None:
        """Set `draft_ids` to at most `max_tokens` tokens from prompt lookup."""
        num_seen_tokens = len(self._proposer)
        self._proposer.extend(self.get_token_ids(num_seen_tokens, len(self) - num_seen_tokens))
        max_tokens = min(max_tokens, self.max_new_tokens - len(self.output_ids) - 1)
        self.draft_ids = self._proposer.propose(max_tokens, min_acceptance_rate)

    def reset_cache_state(self) -> None:
        """Clear the block table and its counters. A preempted sequence resumes with a prefill of all its tokens."""
        self.block_table = []
        self.num_computed_tokens = 0
        self.num_reserved_tokens = 0
        self.num_cached_blocks = 0
        if self.finished:
            self.matcher = None

    def add_prompt_logprobs(self, start: int, logprobs: list[ScoredToken]) -> None:
        """Queue the prompt's logprobs from position `start`, skipping any that were recomputed after preemption."""
        new_logprobs = logprobs[self._next_logprob_position - start :]
        self._pending_logprobs += new_logprobs
        self._next_logprob_position += len(new_logprobs)

    def append_token(self, token_id: int, logprobs: ScoredToken | None = None) -> None:
        """Append a sampled token and any tokens that the grammar then forces, and emit their text.

        If `max_new_tokens` is 0, only finish the sequence. Raise BadRequestError if the grammar cannot be satisfied.
        """
        if not self.max_new_tokens:
            self._finish("", "length")
            return
        is_stop_token = token_id in self.stop_ids
        forced_ids: list[int] = []
        if self.matcher and not is_stop_token:
            self.matcher.consume_token(token_id)
            if not logprobs:  # a forced token is not sampled, so it would have no logprob
                forced_ids = self.matcher.compute_ff_tokens()
            self.matcher.consume_tokens(forced_ids)
        # A matcher that has failed, or has no valid continuation, allows only stop tokens. That output is incomplete.
        if self.matcher and (self.matcher.is_error() or (is_stop_token and not self.matcher.is_accepting())):
            field_name = self._grammar and self._grammar.field
            raise BadRequestError(f"{field_name}: the grammar is too complex to enforce, or no value can satisfy it")
        if logprobs and not is_stop_token:
            self._pending_logprobs.append(logprobs)
        for new_id in [token_id, *forced_ids]:
            if not self.finished:
                self._append_output_token(new_id)

    def fail(self, error: ServiceError) -> None:
        """Finish the sequence and emit `error`, unless it has already finished."""
        if not self.finished:
            self.finished = True
            self.emit(error)

    def _append_output_token(self, token_id: int) -> None:
        """Append one output token, emit its text, and finish the sequence if a stop condition is met.

        Raise BadRequestError if a stop string interrupts output that the grammar requires.
        """
        self.output_ids.append(token_id)
        text = "" if token_id in self.stop_ids else self._detokenizer.add_token(token_id)
        if self._detokenizer.stopped and self._grammar and not self._grammar.has_free_text:
            raise BadRequestError(f"stop: a stop string occurs inside the output that {self._grammar.field} requires")
        if token_id in self.stop_ids or self._detokenizer.stopped:
            self._finish(text, "stop")
        elif len(self.output_ids) == self.max_new_tokens:
            self._finish(text, "length")
        elif text:
            self.emit(self._build_delta(text))

    def _build_delta(self, text: str) -> Delta:
        """Return a delta with `text`, and move the pending logprobs into it."""
        delta = Delta(self.index, text, scored_tokens=self._pending_logprobs)
        self._pending_logprobs = []
        return delta

    def _finish(self, text: str, finish_reason: Literal["stop", "length"]) -> None:
        """Mark the sequence as finished, and emit the final delta with the remaining text and the token counts."""
        self.finished = True
        delta = self._build_delta(text + self._detokenizer.flush())
        delta.finish_reason = finish_reason
        delta.cached_tokens = self.num_cached_tokens
        delta.prompt_tokens = len(self.prompt_ids)
        delta.completion_tokens = len(self.output_ids)
        self.emit(delta)
