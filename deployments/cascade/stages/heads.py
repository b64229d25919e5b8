"""Learned stand-ins: linear heads over hashed words and over a model's vectors. Calibration and serving share this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from deployments.cascade.stages.novelty import NoveltyGate
from deployments.cascade.stages.words import PIECE_HASH_SPACE, build_word_features, hash_word_pieces
from deployments.common.errors import BadRequestError
from deployments.schemas.verification.certificate import Certificate, FeatureModel, validate_weights
from deployments.schemas.verification.messages import WORDS

KNOWN_PIECES_KEY = f"{WORDS}.known_pieces"


class StagePredictions(NamedTuple):
    """One learned stage's output. Each array has one entry per text."""

    label_indices: np.ndarray
    margins: np.ndarray
    is_novel: np.ndarray


def select_labels(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's most probable label index, and its margin: the log odds against all the other labels."""
    label_indices = logits.argmax(1)
    is_selected = np.arange(logits.shape[1]) == label_indices[:, None]
    other_logits = np.where(is_selected, -np.inf, logits.astype(float))
    return label_indices, logits.max(1) - np.logaddexp.reduce(other_logits, axis=1)


class Heads:
    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        mixes: Mapping[str, Mapping[str, float]],
        novelty_thresholds: Mapping[str, float],
    ) -> None:
        """`arrays` holds `NAME.weight` of (features, labels) and `NAME.bias` for each head.

        `mixes` gives each stage's coefficient for each head. A stage in `novelty_thresholds` has a gate, which reads
        KNOWN_PIECES_KEY and, if it is present, `STAGE.centroids`.
        """
        self._arrays = {
            key: array if key == KNOWN_PIECES_KEY else array.astype(np.float32) for key, array in arrays.items()
        }
        self._mixes = mixes
        self._gates = {
            stage_name: NoveltyGate(threshold, arrays[KNOWN_PIECES_KEY], self._arrays.get(f"{stage_name}.centroids"))
            for stage_name, threshold in novelty_thresholds.items()
        }

    @classmethod
    def from_weights(cls, certificate: Certificate, weights: bytes) -> "Heads":
        """Load the weights file. Raise BadRequestError unless it matches `certificate`."""
        learned = certificate.learned
        if not learned:
            raise BadRequestError("weights: this certificate has no learned stand-in")
        try:
            validate_weights(learned, weights)
        except ValueError as error:
            raise BadRequestError(f"weights: {error}") from None
        try:
            arrays = safetensors.numpy.load(weights)
        except (SafetensorError, KeyError, TypeError):
            raise BadRequestError("weights: they are no safetensors file of plain arrays") from None
        for head_name in {head_name for mix in learned.stages.values() for head_name in mix}:
            _validate_head(arrays, head_name, learned.feature_models.get(head_name), len(certificate.decisions))
        for stage_name in certificate.novelty_thresholds:
            _validate_gate(arrays, stage_name, learned.feature_models.get(stage_name))
        return cls(arrays, learned.stages, certificate.novelty_thresholds)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def predict(self, stage_name: str, texts: list[str], vectors: Mapping[str, np.ndarray]) -> StagePredictions:
        """Return the stage's label, margin and novelty flag per text. `vectors` is keyed by feature model name."""
        pieces = hash_word_pieces(texts)
        logits = self._compute_logits(self._mixes[stage_name], pieces, vectors)
        label_indices, margins = select_labels(logits)
        is_novel = np.zeros(len(texts), bool)
        if gate := self._gates.get(stage_name):
            is_novel = gate.flag_novel_rows(pieces, logits, vectors.get(stage_name))
        return StagePredictions(label_indices, margins, is_novel)

    def _compute_logits(self, mix: Mapping[str, float], pieces: Any, vectors: Mapping[str, np.ndarray]) -> np.ndarray:
        terms = []
        for head_name, coefficient in mix.items():
            weight = self._arrays[f"{head_name}.weight"]
            if head_name == WORDS:
                product = build_word_features(pieces, len(weight)) @ weight
            else:  # unlike BLAS, einsum starts no threads, which would spin on the models' cores
                product = np.einsum("tf,fl->tl", vectors[head_name], weight)
            terms.append(coefficient * (product + self._arrays[f"{head_name}.bias"]))
        return np.sum(terms, axis=0)


def _validate_head(
    arrays: Mapping[str, np.ndarray], head_name: str, model: FeatureModel | None, label_count: int
) -> None:
    weight = arrays.get(f"{head_name}.weight", np.empty(0))
    bias = arrays.get(f"{head_name}.bias", np.empty(0))
    feature_count = len(model.probe) if model else max(weight.size // label_count, 1)
    has_valid_shape = weight.shape == (feature_count, label_count) and bias.shape == (label_count,)
    has_valid_buckets = model is not None or PIECE_HASH_SPACE % feature_count == 0
    if not (has_valid_shape and has_valid_buckets and np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise BadRequestError(f"weights: the head {head_name} is missing, has the wrong shape or is not finite")


def _validate_gate(arrays: Mapping[str, np.ndarray], stage_name: str, model: FeatureModel | None) -> None:
    known_pieces = arrays.get(KNOWN_PIECES_KEY, np.empty(0))
    if known_pieces.dtype != np.int32 or known_pieces.ndim != 1 or (known_pieces[1:] <= known_pieces[:-1]).any():
        raise BadRequestError(f"weights: {KNOWN_PIECES_KEY} must be a sorted int32 vector")
    centroids = arrays.get(f"{stage_name}.centroids")
    if centroids is None:
        return
    if not (model and centroids.shape[1:] == (len(model.probe),) and len(centroids) and np.isfinite(centroids).all()):
        raise BadRequestError(f"weights: {stage_name}.centroids has the wrong shape or is not finite")
