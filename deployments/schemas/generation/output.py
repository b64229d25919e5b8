"""The outputs of a generator, for both chat and text completions."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from deployments.schemas.generation.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class ScoredToken(NamedTuple):
    """A token's log probability under the raw logits, before any penalty, temperature or grammar."""

    id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]  # token ids and logprobs, in descending order


@dataclass(slots=True)
class Delta:
    """New text of one choice. Only a choice's final delta has `finish_reason` and the token counts."""

    index: int
    text: str
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    scored_tokens: list[ScoredToken] = field(default_factory=list)


def merge_deltas(deltas: list[Delta]) -> list[Delta]:
    """Concatenate the deltas of each choice. Return one delta for each choice, sorted by index."""
    deltas_by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        deltas_by_index.setdefault(delta.index, []).append(delta)
    merged_deltas = []
    for _, choice_deltas in sorted(deltas_by_index.items()):
        text = "".join(delta.text for delta in choice_deltas)
        tokens = [token for delta in choice_deltas for token in delta.scored_tokens]
        merged_deltas.append(replace(choice_deltas[-1], text=text, scored_tokens=tokens))
    return merged_deltas


class TopLogprob(TypedDict):
    token: str
    logprob: float | None  # None for the first prompt token
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


@dataclass(slots=True)
class Output(Delta):
    """A parsed delta: `text` is only the content, and `logprobs` has decoded tokens in OpenAI's format."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
