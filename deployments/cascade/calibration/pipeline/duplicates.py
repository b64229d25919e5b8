"""Finds the rows that are duplicates or near-duplicates of one another.

Two rows are duplicates if their words are equal after normalization, which ignores letter case, spacing, punctuation,
numbers and ids. They are near-duplicates if each field is within an edit budget that grows with the field's length.
Boilerplate adds nothing to that length. MinHash selects the pairs to compare, so the time is linear in the rows.
"""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array

Words = tuple[str, ...]
Feature = str | tuple[str, str]  # a word or a word pair
Document = tuple[Words, ...]  # the words of each field of one row

_ID_PLACEHOLDER = "0"
_ASCII_RUN = re.compile(r"[a-z0-9][a-z0-9_.:/@-]*")
_DIGIT = re.compile(r"\d")
# A word of a script that uses spaces (below U+0E00), or one other character, such as an ideograph or an emoji.
_WORD = re.compile(rf"[^\W_\u0e00-\U0010ffff]+|[^\s\u2010-\u2027{re.escape(string.punctuation)}]")

_CHARACTERS_PER_EDIT = 10
_MAX_EDIT_BUDGET = 12  # characters
_UNIQUE_WORD_COST = 1  # for each removed or added word that no other row has
_TYPO_BUDGET = 2  # applies to any field of at least _MIN_TYPO_LENGTH characters, boilerplate included
_MIN_TYPO_LENGTH = 16
_BOILERPLATE_SHARE = 0.05  # a word pair in a larger share of the rows is boilerplate
_MIN_BOILERPLATE_COUNT = 20

_SIGNATURE_SIZE = 32
_SORT_KEY_SIZE = 4
_MIN_SIGNATURE_AGREEMENT = 0.25
_MAX_FEATURE_DIFFERENCE = 30  # words and word pairs that only one of two rows has; one replaced word makes 6
_MAX_FEATURE_DIFFERENCE_SHARE = 0.55


def find_duplicate_clusters(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return a cluster id for each row, given its fields. The clusters do not depend on the order of the rows."""
    row_documents = [_normalize_fields(fields) for fields in rows]
    documents = sorted(set(row_documents))
    clusters = DisjointSet(range(len(documents)))
    first_indices: dict[tuple[str, ...], int] = {}
    for index, document in enumerate(documents):
        unspaced = tuple("".join(words) for words in document)
        clusters.merge(index, first_indices.setdefault(unspaced, index))
    if len(documents) > 1:
        corpus = _Corpus(documents)
        for first, second in corpus.iter_candidate_pairs():
            if not clusters.connected(first, second) and corpus.is_near_duplicate(first, second):
                clusters.merge(first, second)
    cluster_ids = {document: clusters[index] for index, document in enumerate(documents)}
    return [cluster_ids[document] for document in row_documents]


def _normalize_fields(fields: Sequence[str]) -> Document:
    """Return each field's case-folded words. Numbers and ids become a placeholder if they are under half of them."""
    texts = [unicodedata.normalize("NFKC", field).casefold() for field in fields]
    masked = tuple(_split_words(_mask_ids(text)) for text in texts)
    if 2 * sum(words.count(_ID_PLACEHOLDER) for words in masked) < sum(map(len, masked)):
        return masked
    return tuple(_split_words(text) for text in texts)


def _mask_ids(text: str) -> str:
    """Replace each ASCII token that contains a digit with _ID_PLACEHOLDER."""
    if not _DIGIT.search(text):
        return text
    return _ASCII_RUN.sub(lambda run: f" {_ID_PLACEHOLDER} " if _DIGIT.search(run[0]) else run[0], text)


def _split_words(text: str) -> Words:
    return tuple(_WORD.findall(text)) or (text.strip(),)


def _list_word_pairs(words: Words) -> list[tuple[str, str]]:
    """Return each word with its predecessor."""
    return list(pairwise(("", *words)))


class _Edit(NamedTuple):
    removed: Words
    added: Words
    is_at_boundary: bool  # at the start or the end of the field


class _Corpus:
    """The distinct documents, with the document frequency of each feature."""

    def __init__(self, documents: list[Document]) -> None:
        self._documents = documents
        self._feature_ids: dict[Feature, int] = {}
        rows = [self._encode_features(document) for document in documents]
        offsets = np.cumsum([0, *map(len, rows)])
        indices = np.concatenate(rows)
        self._features = csr_array((np.ones(len(indices), np.int8), indices, offsets))
        self._frequencies = np.bincount(indices)
        self._boilerplate_frequency = max(_MIN_BOILERPLATE_COUNT, _BOILERPLATE_SHARE * len(documents))
        self._get_content_length = cache(self._compute_content_length)

    def iter_candidate_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield index pairs of similar documents: neighbours when MinHash signatures are sorted by a column window."""
        signatures = self._compute_signatures()
        feature_counts = np.diff(self._features.indptr)
        pair_batches = []
        for start in range(_SIGNATURE_SIZE):
            sort_keys = signatures.take(range(start, start + _SORT_KEY_SIZE), axis=1, mode="wrap")
            order = np.lexsort(sort_keys.T)
            first, second = order[:-1], order[1:]
            is_similar = (signatures[first] == signatures[second]).mean(axis=1) >= _MIN_SIGNATURE_AGREEMENT
            first, second = first[is_similar], second[is_similar]
            differences = np.diff((self._features[first] - self._features[second]).indptr)
            limits = _MAX_FEATURE_DIFFERENCE_SHARE * (feature_counts[first] + feature_counts[second])
            is_close = differences <= np.minimum(limits, _MAX_FEATURE_DIFFERENCE)
            pair_batches.append(np.column_stack([first[is_close], second[is_close]]))
        yield from np.unique(np.sort(np.concatenate(pair_batches), axis=1), axis=0).tolist()

    def is_near_duplicate(self, first: int, second: int) -> bool:
        first_fields, second_fields = self._documents[first], self._documents[second]
        return len(first_fields) == len(second_fields) and all(map(self._is_within_budget, first_fields, second_fields))

    def _encode_features(self, document: Document) -> np.ndarray:
        """Return the sorted ids of `document`'s words and word pairs, adding new ones to `_feature_ids`."""
        features: Iterator[Feature] = chain(*document, *map(_list_word_pairs, document))
        ids = {self._feature_ids.setdefault(feature, len(self._feature_ids)) for feature in features}
        return np.array(sorted(ids), np.int32)

    def _compute_signatures(self) -> np.ndarray:
        """Return each document's MinHash signature, weighted by IDF so that boilerplate is rarely the minimum."""
        weights = np.log((len(self._documents) + 1) / np.maximum(self._frequencies, 2))
        weights[self._frequencies == 1] /= 4  # such a feature cannot match, and is often the typo or the id
        generator = np.random.default_rng(0)
        columns = []
        for _ in range(_SIGNATURE_SIZE):
            hashes = (generator.exponential(size=len(weights)) / weights).astype(np.float32)
            columns.append(np.minimum.reduceat(hashes[self._features.indices], self._features.indptr[:-1]))
        return np.column_stack(columns)

    def _get_frequency(self, feature: Feature) -> int:
        return self._frequencies[self._feature_ids[feature]]

    def _is_within_budget(self, first: Words, second: Words) -> bool:
        """Return whether the edits between two fields fit the typo budget, or the length-dependent edit budget."""
        if first == second:
            return True
        content_length = max(self._get_content_length(first), self._get_content_length(second))
        edit_budget = min(content_length // _CHARACTERS_PER_EDIT, _MAX_EDIT_BUDGET)
        typo_budget = _TYPO_BUDGET if sum(map(len, first)) >= _MIN_TYPO_LENGTH else 0
        character_cost = 0
        discounted_cost = 0.0
        for edit in _list_edits(first, second):
            cost = _count_changed_characters(edit)
            character_cost += cost
            discounted_cost += min(cost, self._get_discounted_cost(edit))
            if character_cost > typo_budget and discounted_cost > edit_budget:
                return False
        return True

    def _get_discounted_cost(self, edit: _Edit) -> float:
        """Return the reduced cost of editing an id, a greeting, a sign-off or a word unique to one row, or else inf."""
        words = [word for word in edit.removed + edit.added if word != _ID_PLACEHOLDER]
        is_insertion = not edit.removed or not edit.added
        if edit.is_at_boundary and (is_insertion or all(map(self._is_boilerplate, words))):
            return len(words)
        if all(self._get_frequency(word) == 1 for word in words):
            return _UNIQUE_WORD_COST * len(words)
        return math.inf

    def _is_boilerplate(self, feature: Feature) -> bool:
        return self._get_frequency(feature) > self._boilerplate_frequency

    def _compute_content_length(self, words: Words) -> int:
        """Return the character count of `words`, without boilerplate."""
        return sum(len(pair[1]) for pair in _list_word_pairs(words) if not self._is_boilerplate(pair))


def _list_edits(first: Words, second: Words) -> list[_Edit]:
    """Return the edits that turn `first` into `second`. Common ends are trimmed first, since alignment is quadratic."""
    prefix_length = _count_common_prefix(first, second)
    suffix_length = _count_common_prefix(first[prefix_length:][::-1], second[prefix_length:][::-1])
    first = first[prefix_length : len(first) - suffix_length]
    second = second[prefix_length : len(second) - suffix_length]
    edits = []
    for tag, start, end, other_start, other_end in SequenceMatcher(None, first, second).get_opcodes():
        if tag != "equal":
            is_at_boundary = prefix_length + start == 0 or (end == len(first) and suffix_length == 0)
            edits.append(_Edit(first[start:end], second[other_start:other_end], is_at_boundary))
    return edits


def _count_common_prefix(first: Words, second: Words) -> int:
    mismatches = (index for index, (word, other) in enumerate(zip(first, second, strict=False)) if word != other)
    return next(mismatches, min(len(first), len(second)))


def _count_changed_characters(edit: _Edit) -> int:
    """Approximate the edit distance. The difference of the character counts is a lower bound in linear time."""
    removed = "".join(edit.removed)
    added = "".join(edit.added)
    longer, shorter = sorted([removed, added], key=len, reverse=True)
    lower_bound = (Counter(longer) - Counter(shorter)).total()
    if lower_bound > _MAX_EDIT_BUDGET or not shorter:
        return lower_bound
    return len(longer) - sum(block.size for block in SequenceMatcher(None, removed, added).get_matching_blocks())
