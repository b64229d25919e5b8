"""The novelty gate of a learned stage, which flags text that is unlike the training rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class NoveltyGate:
    """A text is novel if it has no known word piece, or if its familiarity score is below `threshold`."""

    threshold: float
    known_pieces: np.ndarray  # the sorted hashes of the word pieces that occur in at least two training rows
    centroids: np.ndarray | None = None  # unit vectors, for a stage that reads an embedder

    def flag_novel_rows(self, pieces: Any, logits: np.ndarray, vectors: np.ndarray | None) -> np.ndarray:
        """Return a mask of the rows that are unlike the training rows.

        `pieces` comes from `hash_word_pieces`. `logits` and `vectors` are the stage's output and input.
        """
        known_shares = compute_known_shares(pieces, find_known_pieces(pieces, self.known_pieces))
        if self.centroids is not None and vectors is not None:
            scores = score_by_centroids(vectors, self.centroids)
        else:
            scores = score_by_logits(logits, known_shares)
        return ~((known_shares > 0) & (scores >= self.threshold))  # a NaN score is novel


def find_known_pieces(pieces: Any, known_pieces: np.ndarray) -> np.ndarray:
    """Return a mask over the stored entries of the CSR matrix `pieces`: True if in the sorted `known_pieces`."""
    if not len(known_pieces):
        return np.zeros(pieces.nnz, bool)
    hashes = pieces.indices.astype(known_pieces.dtype)  # otherwise searchsorted converts all of known_pieces
    return known_pieces.take(np.searchsorted(known_pieces, hashes), mode="clip") == hashes


def compute_known_shares(pieces: Any, is_known: np.ndarray) -> np.ndarray:
    """Return the share of each row's pieces that `is_known` marks, which is 0 for a row without pieces."""
    cumulative_counts = np.concatenate([[0], np.cumsum(is_known)])
    return np.diff(cumulative_counts[pieces.indptr]) / np.maximum(np.diff(pieces.indptr), 1)


def score_by_logits(logits: np.ndarray, known_shares: np.ndarray) -> np.ndarray:
    """Return the largest centered logit, scaled by the share of known word pieces."""
    return (logits.max(1) - logits.mean(1)) * known_shares


def score_by_centroids(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the cosine similarity to the nearest centroid."""
    similarities = np.einsum("tf,cf->tc", vectors, centroids)  # unlike BLAS, einsum starts no threads
    return similarities.max(1) / np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)
