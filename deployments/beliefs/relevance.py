"""Checks whether the commits of a narrative have the people, paths and topics that each belief mentions.

This is English keyword matching. It detects hallucinations and copies of the prompt's examples, but proves no belief.
"""

import re
from collections import defaultdict
from enum import IntEnum

from deployments.beliefs.events import Event, parse_events
from deployments.schemas.beliefs import RankedBelief

_TOPIC_PATTERNS = {
    "test": r"\btest",
    "release": r"\breleas|\btag(s|ged)?\b",
    "merge": r"\bmerg",
    "docs": r"\bdoc(s|ument)",
}
# The lookbehinds start a match only at the beginning of a word. Without them, a long word takes quadratic time.
_PATH = re.compile(
    r"(?<![\w.-])[\w.-]++/[\w./-]*|(?<!\w)\w++\.[a-z]{1,4}\b|(?<![\w-])[\w-]++(?= (?:folder|directory|file)\b)"
)
_PATH_STOP_WORDS = frozenset(
    {"a", "the", "same", "each", "every", "one", "single", "source", "new", "that", "this", "e.g"}
)
_OWNERSHIP_CLAIM = re.compile(r"\b(own(s|ed|er)|responsible|maintains|in charge)\b", re.IGNORECASE)
_ACTOR = re.compile(r"^([A-Z][a-z]+) (?:owns|changed|is the (?:author|owner))\b")
_MIN_OWNER_SHARE = 0.75
_MAX_CITED_COMMITS = 5


class _Tier(IntEnum):
    """The primary sort key of a checked belief."""

    SUPPORTED = 0  # several commits match
    UNCHECKED = 1  # it has no term to look up
    WEAK_OR_DUPLICATE = 2  # one commit matches, or an earlier belief has the same terms
    UNSUPPORTED = 3  # no commit matches


class History:
    """An inverted index of a narrative's events. A term is "person NAME", "path PATH" or "topic TOPIC"."""

    def __init__(self, narrative: str) -> None:
        self.events = parse_events(narrative)[::-1]
        self._event_indices_by_term: dict[str, set[int]] = defaultdict(set)
        for index, event in enumerate(self.events):
            for term in _extract_event_terms(event):
                self._event_indices_by_term[term].add(index)

    def extract_terms(self, statement: str) -> frozenset[str]:
        """Return the index terms for the people, paths and topics that `statement` mentions."""
        paths = {path.strip("./").lower() for path in _PATH.findall(statement)} - _PATH_STOP_WORDS
        prose = re.sub(r"(?<!\S)\S+[/.]\w\S*", "", statement)
        terms = {f"person {word}" for word in re.findall(r"\w+", prose)} & self._event_indices_by_term.keys()
        terms |= {f"person {name}" for name in _ACTOR.findall(prose)}  # even if no commit has that name
        terms |= {f"path {path}" for path in paths}
        return frozenset(terms | _extract_topic_terms(prose))

    def find_matching_events(self, statement: str) -> list[Event] | None:
        """Return the commits that match the people, paths and topics in `statement`, newest first.

        None means that `statement` mentions none of these. An empty list means that the history does not support it.
        """
        terms = self.extract_terms(statement)
        if not terms:
            return None
        indices_by_term = {term: self._event_indices_by_term.get(term, set()) for term in terms}
        if not all(indices_by_term.values()):
            return []
        if _OWNERSHIP_CLAIM.search(statement) and not _supports_ownership(indices_by_term):
            return []
        # Topics alone may occur in different commits, as a merge and a release do. Other terms must co-occur.
        if all(term.startswith("topic ") for term in terms):
            indices = set.union(*indices_by_term.values())
        else:
            indices = set.intersection(*indices_by_term.values())
        return [self.events[index] for index in sorted(indices)]


def rerank_by_history(beliefs: list[RankedBelief], narrative: str) -> list[RankedBelief]:
    """Return `beliefs` sorted by how well the commits of `narrative` support them, with corrected citations."""
    history = History(narrative)
    if not history.events:
        return beliefs
    matched_term_sets = set()
    tiered_beliefs = []
    for belief in beliefs:
        events = history.find_matching_events(belief.statement)
        if events is None:
            tiered_beliefs.append((_Tier.UNCHECKED, belief))
        elif not events:
            tiered_beliefs.append((_Tier.UNSUPPORTED, belief.model_copy(update={"matching_commits": 0})))
        else:
            terms = history.extract_terms(belief.statement)
            is_supported = len(events) > 1 and terms not in matched_term_sets
            matched_term_sets.add(terms)
            tier = _Tier.SUPPORTED if is_supported else _Tier.WEAK_OR_DUPLICATE
            tiered_beliefs.append((tier, _replace_citations(belief, events)))

    def get_sort_key(item: tuple[_Tier, RankedBelief]) -> tuple[_Tier, bool, int]:
        tier, belief = item
        return tier, not belief.recurred, -(belief.matching_commits or 0)

    return [belief for _, belief in sorted(tiered_beliefs, key=get_sort_key)]


def _supports_ownership(indices_by_term: dict[str, set[int]]) -> bool:
    """Return whether the named people are in at least `_MIN_OWNER_SHARE` of the commits that match the other terms.

    Return False unless the terms include both a person and a path or topic.
    """
    owned_index_sets = [indices for term, indices in indices_by_term.items() if not term.startswith("person ")]
    has_person = len(owned_index_sets) < len(indices_by_term)
    if not has_person or not owned_index_sets:
        return False
    owner_event_count = len(set.intersection(*indices_by_term.values()))
    return owner_event_count >= _MIN_OWNER_SHARE * len(set.intersection(*owned_index_sets))


def _replace_citations(belief: RankedBelief, matching_events: list[Event]) -> RankedBelief:
    """Return a copy of `belief` that cites up to `_MAX_CITED_COMMITS` of `matching_events`, preferring cited ones."""
    events = sorted(matching_events, key=lambda event: event.commit not in belief.evidence.commits)[:_MAX_CITED_COMMITS]
    files = [path for path in belief.evidence.files if any(path in event.paths for event in events)]
    evidence = belief.evidence.model_copy(update={"commits": [event.commit for event in events], "files": files})
    update = {"matching_commits": len(matching_events), "evidence": evidence, "citations_exist": True}
    return belief.model_copy(update=update)


def _extract_event_terms(event: Event) -> set[str]:
    """Return the index terms of `event`: its people, its topics, and each prefix and component of its paths."""
    names = re.findall(r"\b[A-Z]\w+", f"{event.author or ''} {event.committer or ''}")
    terms = {f"person {name}" for name in names}
    for path in event.paths:
        components = path.lower().split("/")
        terms |= {f"path {component}" for component in components}
        terms |= {f"path {'/'.join(components[:length])}" for length in range(len(components) + 1)}
    keywords = list(event.paths)
    if event.author is None:
        keywords.append("merge")
    if event.tags:
        keywords.append("release")
    return terms | _extract_topic_terms(" ".join(keywords).replace("_", " "))


def _extract_topic_terms(text: str) -> set[str]:
    """Return the index term of each topic in `_TOPIC_PATTERNS` that `text` mentions."""
    return {f"topic {topic}" for topic, pattern in _TOPIC_PATTERNS.items() if re.search(pattern, text, re.IGNORECASE)}
