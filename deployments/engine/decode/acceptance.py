"""Turns one step's logits into tokens: samples, verifies draft tokens, and computes prompt logprobs."""

from typing import NamedTuple

from torch import Tensor

from deployments.common.errors import ServiceError, to_service_error
from deployments.engine.decode.sampler import gather_logprobs, sample_tokens
from deployments.engine.decode.scheduler import ScheduledBatch
from deployments.engine.decode.sequence import Sequence
from deployments.engine.device import to_device
from deployments.schemas.generation.output import ScoredToken


class SampledToken(NamedTuple):
    seq: Sequence
    logits_row: int
    token_id: int | None  # None if the logits were not finite
    logprobs: ScoredToken | None


def record_prompt_logprobs(logits: Tensor, scheduled: ScheduledBatch) -> None:
    """Compute the logprobs of this step's prompt tokens, and queue them on each sequence that requested them."""
    end = 0
    for seq, num_tokens in scheduled:
        start = end
        end += seq.count_logits(num_tokens)
        if not seq.needs_prompt_logprobs:
            continue
        first_position = seq.num_computed_tokens + 1
        target_ids = seq.get_token_ids(first_position, num_tokens)
        if target_ids:
            logprobs = logits[start : start + len(target_ids)].log_softmax(1)
            top_counts = [seq.params.logprobs or 0] * len(target_ids)
            seq.add_prompt_logprobs(first_position, gather_logprobs(logprobs, target_ids, top_counts))


def get_sampling_rows(scheduled: ScheduledBatch) -> dict[Sequence, int]:
    """Return the row of the step's logits from which each fully prefilled sequence samples its next token.

    Call this before `record_prompt_logprobs`, which changes the sequences' `count_logits`.
    """
    logits_rows = {}
    end = 0
    for seq, num_tokens in scheduled:
        end += seq.count_logits(num_tokens)
        if num_tokens >= seq.num_uncomputed_tokens and not seq.finished:
            logits_rows[seq] = end - 1 - len(seq.draft_ids)
    return logits_rows


def sample_rows(logits: Tensor, logits_rows: dict[Sequence, int]) -> list[SampledToken]:
    """Sample one token for each sequence from its row of `logits`, with logprobs if it requested them."""
    if not logits_rows:
        return []
    seqs = list(logits_rows)
    logits = logits.index_select(0, to_device(list(logits_rows.values()), logits.device))
    logprobs = logits.log_softmax(1) if any(seq.params.logprobs is not None for seq in seqs) else None
    token_ids = sample_tokens(logits, seqs)
    scored_tokens = []
    if logprobs is not None:
        top_counts = [seq.params.logprobs or 0 for seq in seqs]
        # A None id (non-finite logits) is scored as token 0. `append_sampled_token` then fails that sequence.
        scored_tokens = gather_logprobs(logprobs, [token_id or 0 for token_id in token_ids], top_counts)
    samples = []
    for index, seq in enumerate(seqs):
        scored_token = None if seq.params.logprobs is None else scored_tokens[index]
        samples.append(SampledToken(seq, logits_rows[seq], token_ids[index], scored_token))
    return samples


def append_sampled_token(sample: SampledToken) -> bool:
    """Append the sampled token to its sequence, or fail the sequence on an error.

    Return True if the token equals the next speculative draft token. That draft token is then removed from
    `draft_ids` and counted as computed, since its keys and values are already in the KV cache.
    """
    seq = sample.seq
    try:
        if sample.token_id is None:
            seq.has_non_finite_logits = True
            raise ServiceError("the model gave a non-finite output")
        seq.append_token(sample.token_id, sample.logprobs)
    except Exception as error:
        seq.fail(to_service_error(error))
    if seq.finished or seq.num_uncomputed_tokens > 1 or seq.draft_ids[:1] != [sample.token_id]:
        return False
    seq.num_computed_tokens += 1
    seq.draft_ids = seq.draft_ids[1:]
    return True
