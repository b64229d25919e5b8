"""Trains the learned stages, and fits their novelty gates, on the training rows."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

from deployments.cascade.calibration.training import (
    FOLD_COUNT,
    assign_folds,
    fit_mix,
    train_vector_head,
    train_words_head,
)
from deployments.cascade.stages.heads import KNOWN_PIECES_KEY, StagePredictions, select_labels
from deployments.cascade.stages.novelty import (
    compute_known_shares,
    find_known_pieces,
    score_by_centroids,
    score_by_logits,
)
from deployments.cascade.stages.words import hash_word_pieces
from deployments.schemas.verification.messages import WORDS

NOVEL_SHARE = 0.025  # of the tuning rows, which a gate flags
# Words detect novelty less well than an embedder. Where one can take the flagged rows, the words gate flags more.
WORDS_NOVEL_SHARE_WITH_FALLBACK = 0.2
_MAX_KNOWN_PIECE_COUNT = 500_000
_MIN_EMBEDDING_SIZE = 64  # a shorter feature vector is taken for a classifier's logits, and is not clustered
_MAX_CENTROID_COUNT = 512
_MAX_CENTROID_VALUE_COUNT = 2**19  # over all centroids, which keeps them within 1 MB of the weights file
_ROWS_PER_CENTROID = 16
_MIN_CLUSTER_SIZE = 5  # the centroid of a smaller cluster would be close to a stored row


@dataclass
class TrainedStages:
    """The first three fields are the arguments of `Heads`."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    mixes: dict[str, dict[str, float]] = field(default_factory=dict)
    novelty_thresholds: dict[str, float] = field(default_factory=dict)
    out_of_fold_predictions: dict[str, StagePredictions] = field(default_factory=dict)


def train_stages(
    texts: list[str],
    vectors: dict[str, np.ndarray],
    targets: np.ndarray,
    label_indices: np.ndarray,
    affordable_models: set[str],
) -> TrainedStages:
    """Train a `words` stage, and one stage for each feature model in `vectors`.

    `affordable_models` are the feature models that are much cheaper than the reference.
    """
    pieces = hash_word_pieces(texts)
    known_pieces, known_shares = _fit_known_pieces(pieces)
    heads = {WORDS: train_words_head(pieces, targets)}
    heads |= {name: train_vector_head(model_vectors, targets) for name, model_vectors in vectors.items()}
    embedders = {
        name
        for name, model_vectors in vectors.items()
        if model_vectors.shape[1] >= _MIN_EMBEDDING_SIZE and model_vectors.shape[1] != targets.shape[1]
    }
    trained = TrainedStages(arrays={KNOWN_PIECES_KEY: known_pieces})
    for name, head in heads.items():
        trained.arrays[f"{name}.weight"] = np.ascontiguousarray(head.weight)
        trained.arrays[f"{name}.bias"] = head.bias
        head_names = list(dict.fromkeys([WORDS, name]))  # words are so cheap that every stage reads them
        coefficients = fit_mix([heads[head_name] for head_name in head_names], label_indices)
        mix = dict(zip(head_names, coefficients, strict=True))
        logits = np.sum([mix[head_name] * heads[head_name].out_of_fold_logits for head_name in mix], axis=0)
        if name in embedders:
            trained.arrays[f"{name}.centroids"], scores = _cross_fit_centroids(vectors[name])
        else:
            scores = score_by_logits(logits, known_shares)
        has_fallback = name == WORDS and bool(embedders & affordable_models)
        threshold = float(np.quantile(scores, WORDS_NOVEL_SHARE_WITH_FALLBACK if has_fallback else NOVEL_SHARE))
        is_novel = (known_shares == 0) | (scores < threshold)
        trained.mixes[name] = mix
        trained.novelty_thresholds[name] = threshold
        trained.out_of_fold_predictions[name] = StagePredictions(*select_labels(logits), is_novel)
    return trained


def _fit_known_pieces(pieces: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted hashes that occur in at least two rows, and each row's leave-one-out share of known pieces."""
    hashes, row_counts = np.unique(pieces.indices.astype(np.int32), return_counts=True)
    is_kept = np.zeros(len(hashes), bool)
    is_kept[np.argsort(-row_counts, kind="stable")[:_MAX_KNOWN_PIECE_COUNT]] = True
    is_known_from_other_rows = find_known_pieces(pieces, hashes[is_kept & (row_counts > 2)])
    return hashes[is_kept & (row_counts > 1)], compute_known_shares(pieces, is_known_from_other_rows)


def _cross_fit_centroids(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroids of all rows, and each row's score against centroids that were fitted without its fold."""
    max_cluster_count = min(_MAX_CENTROID_COUNT, _MAX_CENTROID_VALUE_COUNT // vectors.shape[1])
    cluster_count = int(np.clip(len(vectors) // _ROWS_PER_CENTROID, 1, max_cluster_count))
    folds = assign_folds(len(vectors))
    scores = np.empty(len(vectors))
    for fold in range(FOLD_COUNT):
        centroids = _fit_centroids(vectors[folds != fold], cluster_count)
        scores[folds == fold] = score_by_centroids(vectors[folds == fold], centroids.astype(np.float32))
    return _fit_centroids(vectors, cluster_count), scores


def _fit_centroids(vectors: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the unit-length k-means centroids of `vectors`, without those of very small clusters."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # fewer distinct rows than clusters
        model = KMeans(cluster_count, n_init=1, max_iter=10, random_state=0).fit(normalize(vectors))
    sizes = np.bincount(model.labels_, minlength=cluster_count)
    return normalize(model.cluster_centers_[sizes >= min(_MIN_CLUSTER_SIZE, sizes.max())]).astype(np.float16)
