"""Truncates token ids to a length limit."""

from deployments.common.errors import ContextLengthError
from deployments.engine.tokenizer import exceeds_length
from deployments.schemas.base import Truncate


def truncate_ids(token_ids: list[int], max_tokens: int, from_end: bool) -> list[int]:
    """Return the first `max_tokens` ids, or the last with `from_end`."""
    if from_end:
        return token_ids[max(len(token_ids) - max_tokens, 0) :]
    return token_ids[:max_tokens]


def truncate_texts(
    texts: list[list[int]], max_tokens: int, truncate: Truncate | None, parameter: str
) -> tuple[list[list[int]], list[int]]:
    """Return each text's ids limited to `max_tokens`, and the indices of the truncated texts.

    Raise ContextLengthError, naming `parameter`, if a text is too long and `truncate` is "none".
    """
    truncated_indices = [index for index, token_ids in enumerate(texts) if exceeds_length(token_ids, max_tokens)]
    if truncated_indices and truncate == "none":
        raise ContextLengthError(
            f"{parameter} {truncated_indices[0]} is longer than the limit of {max_tokens} tokens, and truncation is off"
        )
    return [truncate_ids(token_ids, max_tokens, truncate == "start") for token_ids in texts], truncated_indices


def split_token_budget(lengths: list[int], token_budget: int) -> list[int]:
    """Return the truncated length of one text or of each of a pair, by transformers' `longest_first` strategy."""
    if len(lengths) == 1:
        return [min(lengths[0], token_budget)]
    shorter_length = min(*lengths, token_budget // 2)
    longer_length = min(max(lengths), token_budget - shorter_length)
    return [shorter_length, longer_length] if lengths[0] <= lengths[1] else [longer_length, shorter_length]
