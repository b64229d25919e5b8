"""Aggregates the texts of many passes into ranked beliefs."""

import asyncio
import math
from collections import Counter
from typing import NamedTuple

from deployments.beliefs.layout import parse_beliefs
from deployments.beliefs.paraphrase import EmbedFunction, ParaphraseClusterer, normalize_statement
from deployments.schemas.beliefs import Belief, Evidence, RankedBelief

_Z_SCORE = 1.959964  # for a two-sided 95% interval


class _Occurrence(NamedTuple):
    source_index: int  # of the pass or the chunk that produced the belief
    belief: Belief


async def count_votes(chunks: list[str], texts_by_chunk: list[list[str]], embed: EmbedFunction) -> list[list[Belief]]:
    """Return each chunk's beliefs by descending votes.

    `texts_by_chunk` has one text for each MC Dropout pass. A belief gets one vote from each pass that states it.
    """

    def parse_chunks() -> list[list[_Occurrence]]:
        return [_parse_passes(texts, chunk) for chunk, texts in zip(chunks, texts_by_chunk, strict=True)]

    def count_all_votes() -> list[list[Belief]]:
        return [
            _count_chunk_votes(occurrences, len(texts), clusterer)
            for occurrences, texts in zip(occurrences_by_chunk, texts_by_chunk, strict=True)
        ]

    occurrences_by_chunk = await asyncio.to_thread(parse_chunks)
    statements = [belief.statement for occurrences in occurrences_by_chunk for _, belief in occurrences]
    clusterer = await ParaphraseClusterer.from_statements(statements, embed)
    return await asyncio.to_thread(count_all_votes)


async def merge_chunks(beliefs_by_chunk: list[list[Belief]], embed: EmbedFunction) -> list[RankedBelief]:
    """Merge paraphrases across chunks, and rank the resulting beliefs.

    Each chunk has a different prompt, so votes are not summed. A merged belief keeps the wording and the votes of the
    paraphrase with the highest `agreement`.
    """
    occurrences = [_Occurrence(index, belief) for index, beliefs in enumerate(beliefs_by_chunk) for belief in beliefs]
    occurrences.sort(key=lambda occurrence: -occurrence.belief.agreement)
    statements = [belief.statement for _, belief in occurrences]
    clusterer = await ParaphraseClusterer.from_statements(statements, embed)
    merged_beliefs = []
    for group in await asyncio.to_thread(clusterer.group_statements, statements):
        belief = _merge_evidence([occurrences[index].belief for index in group])
        chunk_count = len({occurrences[index].source_index for index in group})
        recurred = chunk_count > 1 or belief.votes > 1
        merged_beliefs.append(RankedBelief(**dict(belief), chunks=chunk_count, recurred=recurred))
    return sorted(
        merged_beliefs,
        key=lambda belief: (not belief.recurred, -belief.chunks, -belief.agreement, not belief.citations_exist),
    )


def compute_wilson_interval(vote_count: int, pass_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the proportion `vote_count / pass_count`."""
    center = vote_count + _Z_SCORE**2 / 2
    half_width = _Z_SCORE * math.sqrt(vote_count * (pass_count - vote_count) / pass_count + _Z_SCORE**2 / 4)
    denominator = pass_count + _Z_SCORE**2
    return round((center - half_width) / denominator, 4), round((center + half_width) / denominator, 4)


def _parse_passes(texts: list[str], chunk: str) -> list[_Occurrence]:
    """Return every belief in the `texts` that were generated for `chunk`, each with the index of its pass."""
    return [_Occurrence(index, belief) for index, text in enumerate(texts) for belief in parse_beliefs(text, chunk)]


def _count_chunk_votes(occurrences: list[_Occurrence], pass_count: int, clusterer: ParaphraseClusterer) -> list[Belief]:
    """Return one belief for each group of paraphrases, with its most frequent wording, by descending votes."""
    frequencies = Counter(normalize_statement(belief.statement) for _, belief in occurrences)
    occurrences = sorted(occurrences, key=lambda item: -frequencies[normalize_statement(item.belief.statement)])
    beliefs = []
    for group in clusterer.group_statements([belief.statement for _, belief in occurrences]):
        members = [occurrences[index].belief for index in group]
        vote_count = len({occurrences[index].source_index for index in group})
        [(confidence, _)] = Counter(member.confidence for member in members).most_common(1)
        update = {
            "votes": vote_count,
            "agreement": vote_count / pass_count,
            "interval": compute_wilson_interval(vote_count, pass_count),
            "confidence": confidence,
        }
        beliefs.append(_merge_evidence(members).model_copy(update=update))
    return sorted(beliefs, key=lambda belief: (-belief.votes, not belief.citations_exist))


def _merge_evidence(beliefs: list[Belief]) -> Belief:
    """Return a copy of `beliefs[0]` with the merged evidence of those `beliefs` that have `citations_exist` set.

    If none has, the copy keeps its own evidence.
    """
    sources = [belief for belief in beliefs if belief.citations_exist] or beliefs[:1]
    evidence = Evidence(
        commits=list(dict.fromkeys(commit for source in sources for commit in source.evidence.commits)),
        files=list(dict.fromkeys(path for source in sources for path in source.evidence.files)),
        pattern=sources[0].evidence.pattern,
    )
    return beliefs[0].model_copy(update={"evidence": evidence, "citations_exist": sources[0].citations_exist})
