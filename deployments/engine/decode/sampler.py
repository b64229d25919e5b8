"""Samples each sequence's next token, on the device that holds the logits."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.engine.decode.noise import Noise
from deployments.engine.decode.sequence import SamplingParams, Sequence
from deployments.engine.device import to_device
from deployments.schemas.generation.output import ScoredToken

_MIN_SAMPLING_TEMPERATURE = 1e-5  # a lower temperature is greedy


class _LogitUpdate(NamedTuple):
    indices: np.ndarray  # into the flattened logits
    values: np.ndarray


def sample_tokens(logits: Tensor, seqs: list[Sequence]) -> list[int | None]:
    """Return each sequence's next token id, or None if its row of `logits` is not finite. Overwrites `logits`."""
    is_finite = logits.sum(1).isfinite()
    _apply_penalties(logits, seqs)
    _apply_grammar_masks(logits, seqs)
    token_ids = logits.max(1).indices
    random_rows = [row for row, seq in enumerate(seqs) if not _is_greedy(seq.params)]
    if random_rows:
        row_indices = to_device(random_rows, logits.device)
        token_ids[row_indices] = _sample_random(logits[row_indices], [seqs[row] for row in random_rows])
    # -1 marks a non-finite row, so that one device-to-host copy returns both the ids and `is_finite`.
    return [token_id if token_id >= 0 else None for token_id in token_ids.where(is_finite, -1).tolist()]


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _MIN_SAMPLING_TEMPERATURE or not params.top_p


def _sample_random(logits: Tensor, seqs: list[Sequence]) -> Tensor:
    """Sample one token id per row with the Gumbel-max trick, after temperature, top-k, top-p and min-p.

    Inverse-CDF sampling would be sensitive to rounding errors in the logits, which depend on the batch.
    """
    all_params = [seq.params for seq in seqs]
    vocab_size = logits.shape[1]
    settings = [[params.temperature, max(params.top_p, 1e-30), params.top_k, params.min_p] for params in all_params]
    temperature, top_p, top_k, min_p = to_device(np.array(settings, np.float32), logits.device).chunk(4, 1)
    logits = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature)
    # The result is that of transformers' order: top-k, top-p over the remaining tokens, and then min-p.
    max_top_k = min(max(params.top_k for params in all_params), vocab_size)
    if max_top_k:
        kth_logits = logits.topk(max_top_k).values.gather(1, top_k.clamp(1, max_top_k).long() - 1)
        logits.masked_fill_((logits < kth_logits) & (top_k > 0), -torch.inf)
    noisy_logits = logits - _get_exponential_noise(seqs, vocab_size, logits.device).log_()
    if any(params.min_p for params in all_params):
        noisy_logits.masked_fill_(logits < min_p.log(), -torch.inf)
    if any(params.top_p < 1 for params in all_params):
        return _sample_top_p(logits, noisy_logits, top_p)
    return noisy_logits.max(1).indices


def _sample_top_p(logits: Tensor, noisy_logits: Tensor, top_p: Tensor) -> Tensor:
    """Return each row's argmax of `noisy_logits` within the `top_p` nucleus of `logits`, by rejection sampling."""
    probs = logits.softmax(1)
    while True:
        token_ids = noisy_logits.max(1, keepdim=True).indices
        is_more_probable = logits > logits.gather(1, token_ids)
        is_rejected = ((probs * is_more_probable).sum(1, keepdim=True) >= top_p) & (top_p < 1)
        if not is_rejected.any():
            return token_ids[:, 0]
        # No token that is less probable than a rejected token is in the nucleus either.
        noisy_logits.masked_fill_(is_rejected & ~is_more_probable, -torch.inf)


def _get_exponential_noise(seqs: list[Sequence], vocab_size: int, device: torch.device) -> Tensor:
    """Return Exp(1) noise, (sequences, vocab_size), keyed by each sequence's seed and length.

    It XORs two tables, since one table has too few extreme values to ever select the rarest tokens.
    """
    keys = [(*seq.params.seed, len(seq)) for seq in seqs]
    first_bits, second_bits = (
        noise.windows[to_device([noise.get_offset(key) for key in keys], device)]
        for noise in _get_noise_tables(vocab_size, device)
    )
    bits = first_bits.bitwise_xor_(second_bits)
    negative_uniform = bits.float().add_(0.5).mul_(-(2**-31)).clamp_min_(2**-24 - 1)  # in (-1, 0)
    return negative_uniform.log1p_().neg_()


@cache
def _get_noise_tables(vocab_size: int, device: torch.device) -> list[Noise]:
    """Return two independent tables of random 31-bit integers. Their names are their seeds."""
    return [Noise(name, vocab_size, lambda bits: bits.to(device)) for name in ("first", "second")]


def _apply_penalties(logits: Tensor, seqs: list[Sequence]) -> None:
    """Apply the repetition, frequency and presence penalties, `logit_bias` and `min_tokens` to `logits` in place.

    All rows' updates are collected on the host, so the operator count does not grow with the batch size.
    """
    flat_logits = logits.view(-1)
    scale_updates: list[_LogitUpdate] = []
    additive_updates: list[_LogitUpdate] = []
    for row, seq in enumerate(seqs):
        params = seq.params
        row_offset = row * logits.shape[1]
        if params.repetition_penalty != 1:
            token_ids = np.unique(seq.prompt_ids + seq.output_ids)
            penalties = np.full(len(token_ids), params.repetition_penalty)
            scale_updates.append(_LogitUpdate(row_offset + token_ids, penalties))
        if seq.output_ids and (params.frequency_penalty or params.presence_penalty):
            token_ids, counts = np.unique(seq.output_ids, return_counts=True)
            penalties = -params.frequency_penalty * counts - params.presence_penalty
            additive_updates.append(_LogitUpdate(row_offset + token_ids, penalties))
        bias = dict(params.logit_bias)
        if len(seq.output_ids) < params.min_tokens:
            bias |= dict.fromkeys(seq.stop_ids, -np.inf)
        if bias:
            additive_updates.append(_LogitUpdate(row_offset + np.array(list(bias)), np.array(list(bias.values()))))
    if scale_updates:
        indices, scales = _concat_updates(scale_updates, logits.device)
        scores = flat_logits[indices]
        flat_logits[indices] = torch.where(scores < 0, scores * scales, scores / scales)
    if additive_updates:
        flat_logits.index_add_(0, *_concat_updates(additive_updates, logits.device))


def _concat_updates(updates: list[_LogitUpdate], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the indices and the values of all `updates`, as two tensors on `device`."""
    indices = np.concatenate([update.indices for update in updates])
    values = np.concatenate([update.values for update in updates])
    return to_device(indices, device), to_device(values.astype(np.float32), device)


def _apply_grammar_masks(logits: Tensor, seqs: list[Sequence]) -> None:
    """Set the logits of the tokens that each sequence's grammar disallows to -inf."""
    if not any(seq.matcher for seq in seqs):
        return
    is_disallowed = np.zeros(logits.shape, bool)
    for row, seq in enumerate(seqs):
        if seq.matcher:
            is_disallowed[row] = np.frombuffer(seq.matcher.compute_logit_bias(), np.uint8)[: logits.shape[1]] == 0
    logits.masked_fill_(to_device(is_disallowed, logits.device), -torch.inf)


def gather_logprobs(logprobs: Tensor, token_ids: list[int], top_counts: list[int]) -> list[ScoredToken]:
    """Return, for each row of `logprobs`, the logprob of `token_ids[row]` and the `top_counts[row]` top logprobs."""
    token_logprobs = logprobs.gather(1, to_device(token_ids, logprobs.device)[:, None])[:, 0].tolist()
    top_k = logprobs.topk(max(top_counts))
    top_ids = top_k.indices.tolist()
    top_values = top_k.values.tolist()
    scored_tokens = []
    for row, (token_id, top_count) in enumerate(zip(token_ids, top_counts, strict=True)):
        top_logprobs = list(zip(top_ids[row][:top_count], top_values[row], strict=False))
        scored_tokens.append(ScoredToken(token_id, token_logprobs[row], top_logprobs))
    return scored_tokens
