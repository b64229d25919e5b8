"""Prompt-lookup speculative decoding: drafts the tokens that followed an earlier match of the sequence's last n-gram.

Draft tokens only add rows to a step. Each token is still sampled from the model's logits, so the output is unchanged.
"""

from typing import NamedTuple

_MAX_NGRAM_SIZE = 6
_ATTENTION_COST = 0.04  # of one token's attention and sampling, in the unit of `SpeculationBudget.token_cost`
_LEARNING_RATE = 0.1  # of the acceptance rates' moving averages


class SpeculationBudget(NamedTuple):
    max_step_tokens: int  # draft tokens fill a step up to this many tokens
    token_cost: float  # the time that one more token adds to the linear layers, as a fraction of one token's time

    def get_min_acceptance_rate(self, num_seqs: int) -> float:
        """Return the acceptance probability at which a draft token's gain equals its cost to `num_seqs` sequences."""
        cost = max(self.token_cost, 0) + _ATTENTION_COST
        return num_seqs * cost / (1 + (num_seqs - 1) * cost)


class _NgramMatch(NamedTuple):
    end: int  # the position of the token that follows the match
    size: int


class PromptLookupProposer:
    """Proposes one sequence's draft tokens.

    It updates its acceptance rates even while it proposes nothing, so it resumes when matches become predictive.
    """

    def __init__(self) -> None:
        self._history = ""  # one character per token, since `str.rfind` is Python's fastest subsequence search
        self._acceptance_rates = [0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8]  # by n-gram size
        self._match: _NgramMatch | None = None

    def __len__(self) -> int:
        return len(self._history)

    def extend(self, token_ids: list[int]) -> None:
        """Append tokens to the history. Update the acceptance rates by whether the n-gram match predicted each."""
        for token in map(chr, token_ids):
            if self._match:
                end, size = self._match
                is_hit = self._history[end] == token
                self._acceptance_rates[size] += _LEARNING_RATE * (is_hit - self._acceptance_rates[size])
                self._match = _NgramMatch(end + 1, min(size + 1, _MAX_NGRAM_SIZE)) if is_hit else None
            self._history += token

    def propose(self, max_tokens: int, min_acceptance_rate: float) -> list[int]:
        """Return up to `max_tokens` draft token ids: those that followed an earlier match of the last n-gram.

        The draft ends where its joint acceptance rate falls below `min_acceptance_rate`.
        """
        if not self._match or self._match.size < _MAX_NGRAM_SIZE:  # keep a full-size match until it mispredicts
            self._match = self._find_longest_match()
        if not self._match:
            return []
        end, size = self._match
        continuation = self._history[end : end + max_tokens]
        acceptance_rate = 1.0
        draft_ids = []
        for index in range(max_tokens):
            acceptance_rate *= self._acceptance_rates[size]
            if acceptance_rate < min_acceptance_rate:
                break
            draft_ids.append(ord(continuation[index % len(continuation)]))
            size = min(size + 1, _MAX_NGRAM_SIZE)
        return draft_ids

    def _find_longest_match(self) -> _NgramMatch | None:
        """Return the latest earlier occurrence of the history's longest repeated suffix, or None."""
        for size in range(min(_MAX_NGRAM_SIZE, len(self._history) - 1), 0, -1):
            start = self._history.rfind(self._history[-size:], 0, -1)
            if start >= 0:
                return _NgramMatch(start + size, size)
        return None
