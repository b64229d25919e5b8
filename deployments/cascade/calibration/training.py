"""Trains linear heads on the reference's answers, with scikit-learn."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from deployments.cascade.stages.words import build_word_features
from deployments.schemas.verification.certificate import MAX_WEIGHT_BYTES

FOLD_COUNT = 4
_WORDS_C = 30  # inverse regularization strength
_VECTORS_C_VALUES = (3, 20)  # noisy answers need the smaller
_MIN_TARGET_PROBABILITY = 0.03  # a smaller probability from the reference is omitted from training
_UNSEEN_LABEL_BIAS = -20


@dataclass
class Head:
    weight: np.ndarray  # (features, labels)
    bias: np.ndarray
    out_of_fold_logits: np.ndarray  # each training row's logits, from a head that was trained without its fold


def assign_folds(row_count: int) -> np.ndarray:
    """Return each row's fold index. Round-robin suffices, since the rows are in random order."""
    return np.arange(row_count) % FOLD_COUNT


def train_words_head(pieces: Any, targets: np.ndarray) -> Head:
    """Train a linear head on `pieces` from `hash_word_pieces`. `targets` is (rows, labels), soft or one-hot."""
    row_count, label_count = targets.shape
    bucket_count = min(2**18, 2 ** int(np.log2(0.7 * MAX_WEIGHT_BYTES / 2 / label_count)))
    features = build_word_features(pieces, bucket_count)
    document_frequencies = np.bincount(features.indices, minlength=bucket_count)
    # A piece from a single row adds little accuracy, and its weight would reveal that the row was in training.
    buckets = np.flatnonzero(document_frequencies > 1)
    idf = (np.log(row_count / document_frequencies[buckets]) / 5).astype(np.float32)  # folded into the weights
    head = _cross_fit_head(features[:, buckets].multiply(idf).tocsr(), targets, _WORDS_C)
    weight = np.zeros((bucket_count, label_count), np.float16)
    weight[buckets] = head.weight * idf[:, None]
    return Head(weight, head.bias, head.out_of_fold_logits)


def train_vector_head(vectors: np.ndarray, targets: np.ndarray) -> Head:
    """Train a linear head on `vectors`, with the regularization that gives the lowest out-of-fold loss."""
    mean = vectors.mean(0)
    scale = max(float(np.sqrt(((vectors - mean) ** 2).sum(1).mean())), 1e-6)
    heads = [_cross_fit_head((vectors - mean) / scale, targets, c) for c in _VECTORS_C_VALUES]
    best_head = min(heads, key=lambda head: _minimize_mix_loss([head], targets.argmax(1)).fun)
    weight = best_head.weight / scale
    return Head(weight, best_head.bias - mean @ weight, best_head.out_of_fold_logits)


def fit_mix(heads: list[Head], label_indices: np.ndarray) -> list[float]:
    """Return the coefficient of each head's logits that maximizes the out-of-fold likelihood of `label_indices`."""
    return _minimize_mix_loss(heads, label_indices).x.round(4).tolist()


def _minimize_mix_loss(heads: list[Head], label_indices: np.ndarray) -> OptimizeResult:
    logits = np.stack([head.out_of_fold_logits for head in heads]).astype(float)
    rows = np.arange(len(label_indices))

    def compute_loss_and_gradient(mix: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(np.tensordot(mix, logits, 1), axis=1)
        gradients = (logits * np.exp(log_probabilities)).sum(2) - logits[:, rows, label_indices]
        return -log_probabilities[rows, label_indices].mean(), gradients.mean(1)

    return minimize(compute_loss_and_gradient, np.ones(len(heads)), jac=True, bounds=[(0.01, 20)] * len(heads))


def _cross_fit_head(features: Any, targets: np.ndarray, c: float) -> Head:
    """Fit a head on all rows, and compute out-of-fold logits. `c` is the inverse regularization strength."""
    folds = assign_folds(len(targets))
    out_of_fold_logits = np.empty(targets.shape, np.float32)
    for fold in range(FOLD_COUNT):
        weight, bias = _fit_logistic_regression(features[folds != fold], targets[folds != fold], c)
        out_of_fold_logits[folds == fold] = features[folds == fold] @ weight + bias
    return Head(*_fit_logistic_regression(features, targets, c), out_of_fold_logits)


def _fit_logistic_regression(features: Any, targets: np.ndarray, c: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and bias fitted to the soft `targets`.

    Each row is repeated for each probable label, with that probability as its sample weight.
    """
    rows, labels = np.nonzero((targets >= _MIN_TARGET_PROBABILITY) | (targets == targets.max(1, keepdims=True)))
    seen_labels = np.unique(labels)
    weight = np.zeros((features.shape[1], targets.shape[1]), np.float32)
    bias = np.full(targets.shape[1], _UNSEEN_LABEL_BIAS, np.float32)
    bias[seen_labels] = 0
    if len(seen_labels) > 1 and features.shape[1]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the test rows validate the fit
            model = LogisticRegression(C=c, max_iter=60).fit(features[rows], labels, targets[rows, labels])
        fitted_labels = seen_labels[-len(model.coef_) :]  # with two labels, coef_ has a row for only the second
        weight[:, fitted_labels] = model.coef_.T
        bias[fitted_labels] = model.intercept_
    return weight, bias
