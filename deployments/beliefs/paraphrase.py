"""Groups statements that are paraphrases of each other."""

import re
from collections.abc import Awaitable, Callable
from typing import Self

import numpy as np

from deployments.beliefs.narrative import extract_words_and_paths

EmbedFunction = Callable[[list[str]], Awaitable[np.ndarray | None]]  # returns None if no embedder is available

_MIN_SIMILARITY = 0.92  # a cosine, tuned for all-MiniLM-L6-v2
_MAX_CANDIDATE_GROUPS = 32
# Some embedders give any two texts a high cosine. These sentences measure that baseline, to raise the threshold.
_UNRELATED_SENTENCES = [
    "Releases are tagged every month.",
    "One person owns the networking code.",
    "Tests accompany most bug fixes.",
    "The documentation is rarely translated.",
]
_NEGATION = re.compile(
    r"\b(?:no|not|never|none|nobody|nothing|neither|nor|without|cannot|rarely|seldom|hardly|scarcely|few"
    r"|lack\w*|avoid\w*|fails?|absent|missing)\b|n['’]t\b"
)
_MAX_COMPARED_CHARACTERS = 2000  # about an embedder's context length
_NEGATING_PREFIXES = ("un", "in", "im", "ir", "il", "dis", "non", "non-", "de", "anti-", "a")
_ANTONYMS = [
    ("small smaller short tiny minor low less fewer", "large larger big long huge major high more many"),
    ("before earlier first", "after later last"),
    ("add adds added adding", "remove removes removed removing delete deletes deleted"),
    ("increase increases increased increasing", "decrease decreases decreased decreasing"),
    ("always all every", "sometimes some occasionally"),
    ("same single one together", "different multiple several separate separately"),
    ("good well fast quickly strong", "bad poor poorly slow slowly weak"),
    (
        "enable enables enabled include includes included",
        "disable disables disabled exclude excludes excluded",
    ),
]


def normalize_statement(statement: str) -> str:
    """Return `statement` in lowercase, with whitespace collapsed and no trailing period."""
    return " ".join(statement.lower().split()).rstrip(".")


def has_conflict(first: str, second: str) -> bool:
    """Return whether two statements differ in a negation, an antonym, a name or a path, which embeddings can miss."""
    first = first[:_MAX_COMPARED_CHARACTERS]
    second = second[:_MAX_COMPARED_CHARACTERS]
    if len(_NEGATION.findall(first.lower())) != len(_NEGATION.findall(second.lower())):
        return True
    first_words = set(extract_words_and_paths(first.lower()))
    second_words = set(extract_words_and_paths(second.lower()))
    only_in_first = first_words - second_words
    only_in_second = second_words - first_words
    return (
        _contains_entity(only_in_first, first)
        or _contains_entity(only_in_second, second)
        or _contains_antonym(only_in_first, only_in_second)
        or _contains_antonym(only_in_second, only_in_first)
    )


def _contains_entity(words: set[str], statement: str) -> bool:
    """Return whether any of the lowercase `words` is a number, a path, or a capitalized name in `statement`."""
    names = {name.lower() for name in re.findall(r"(?<=\s)[A-Z][\w-]*", statement)}
    return bool(words & names) or any(re.search(r"[\d./_]", word) for word in words)


def _contains_antonym(words: set[str], other_words: set[str]) -> bool:
    """Return whether `other_words` has an antonym of one of `words`. This is not symmetric in its arguments."""
    if any(prefix + word in other_words for word in words for prefix in _NEGATING_PREFIXES):
        return True
    return any(words & set(terms.split()) and other_words & set(antonyms.split()) for terms, antonyms in _ANTONYMS)


class ParaphraseClusterer:
    def __init__(self, embeddings: dict[str, np.ndarray], min_similarity: float) -> None:
        self._embeddings = embeddings  # by normalized statement; if empty, only equal statements are grouped
        self._min_similarity = min_similarity

    @classmethod
    async def from_statements(cls, statements: list[str], embed: EmbedFunction) -> Self:
        """Embed `statements`, and return a clusterer with a similarity threshold that suits the embedder.

        If `embed` returns None, the clusterer groups only statements whose normalized texts are equal.
        """
        distinct_statements = list(dict.fromkeys(map(normalize_statement, statements)))
        vectors = await embed(_UNRELATED_SENTENCES + distinct_statements) if len(distinct_statements) > 1 else None
        if vectors is None:
            return cls({}, 1)
        unrelated_count = len(_UNRELATED_SENTENCES)
        unrelated_similarities = vectors[:unrelated_count] @ vectors[:unrelated_count].T
        baseline_similarity = float(unrelated_similarities[np.triu_indices(unrelated_count, 1)].mean())
        min_similarity = max(_MIN_SIMILARITY, 1 - (1 - baseline_similarity) / 10)
        return cls(dict(zip(distinct_statements, vectors[unrelated_count:], strict=True)), min_similarity)

    def group_statements(self, statements: list[str]) -> list[list[int]]:
        """Partition the indices of `statements` into groups of paraphrases.

        This is leader clustering: a statement is compared only with each group's first member, so groups cannot drift.
        """
        groups: list[list[int]] = []
        groups_by_text: dict[str, list[int]] = {}
        dimension = len(next(iter(self._embeddings.values()), ()))
        leader_vectors = np.zeros((len(statements), dimension), np.float32)
        for index, statement in enumerate(statements):
            text = normalize_statement(statement)
            group = groups_by_text.get(text)
            if group is None and self._embeddings:
                vector = self._embeddings[text]
                for group_index in self._find_similar_rows(leader_vectors[: len(groups)], vector):
                    leader_index = groups[group_index][0]
                    if not has_conflict(statements[leader_index], statement):
                        group = groups[group_index]
                        break
            if group is None:
                if self._embeddings:
                    leader_vectors[len(groups)] = self._embeddings[text]
                group = []
                groups.append(group)
            group.append(index)
            groups_by_text[text] = group
        return groups

    def _find_similar_rows(self, matrix: np.ndarray, vector: np.ndarray) -> list[int]:
        """Return the indices of the rows whose cosine with `vector` reaches the threshold, by descending cosine."""
        similarities = matrix @ vector
        indices = np.flatnonzero(similarities >= self._min_similarity).tolist()
        return sorted(indices, key=lambda index: -similarities[index])[:_MAX_CANDIDATE_GROUPS]
