"""Hashed word pieces: the features of the `words` head. Stored weights depend on every option here."""

from functools import cache
from typing import Any

import numpy as np

PIECE_HASH_SPACE = 2**30  # a head's bucket count divides it, so a piece's bucket is its hash modulo that count


def hash_word_pieces(texts: list[str]) -> Any:
    """Return a CSR matrix of (texts, PIECE_HASH_SPACE), with a 1 for each distinct piece of each text."""
    return _get_vectorizer().transform(texts)


def build_word_features(pieces: Any, bucket_count: int) -> Any:
    """Fold the output of `hash_word_pieces` into binary rows of `bucket_count` columns, with an L2 norm of 1."""
    from scipy.sparse import csr_matrix

    shape = (pieces.shape[0], bucket_count)
    features = csr_matrix((pieces.data, pieces.indices % bucket_count, pieces.indptr), shape=shape, copy=True)
    features.sum_duplicates()
    counts = np.diff(features.indptr)
    features.data = (1 / np.sqrt(np.repeat(counts, counts))).astype(np.float32)
    return features


@cache
def _get_vectorizer() -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer  # the import takes a second

    return HashingVectorizer(
        n_features=PIECE_HASH_SPACE,
        analyzer="char_wb",
        ngram_range=(4, 5),
        binary=True,
        alternate_sign=False,
        norm=None,
        dtype=np.float32,
    )
