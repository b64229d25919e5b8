"""The outputs of embedders and classifiers, as the features of learned stages."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from deployments.common.errors import BadRequestError, ServiceError, UnavailableError
from deployments.config.base import ModelConfig
from deployments.schemas.classification import ClassifierApi, ClassifyRequest
from deployments.schemas.deployment import Deployment
from deployments.schemas.embedding import EmbedderApi, EmbedRequest
from deployments.schemas.verification.certificate import FeatureModel
from deployments.schemas.verification.messages import QUANTIZED, WORDS, Features

_PROBE_TEXT = "Two red kites crossed the river early."  # stored certificates hold its features, so never change it
_PROBE_TOLERANCE = 0.005  # relative L2 distance: admits another CPU, and rejects another precision


class FeatureModelChangedError(Exception):
    """A feature model is not the one that a head was trained on."""


class FeatureModels:
    def __init__(self, models: Mapping[str, ModelConfig], deployments: Mapping[str, Deployment[Any]]) -> None:
        self._deployments = deployments
        self.kinds = {
            name: model.kind
            for name, model in models.items()
            if model.kind in ("embedder", "classifier") and name not in (WORDS, QUANTIZED)
        }

    async def select_defaults(self, labels: list[str]) -> list[str]:
        """Return the names of the first embedder, and of each running classifier whose labels are `labels`."""
        names = [name for name, kind in self.kinds.items() if kind == "embedder"][:1]
        expected_labels = {label.casefold() for label in labels}
        for name, kind in self.kinds.items():
            if kind != "classifier" or name not in self._deployments:
                continue
            classifier: ClassifierApi = self._deployments[name].remote_fail_fast
            with suppress(ServiceError):
                result = await classifier.classify(ClassifyRequest(inputs=[[_PROBE_TEXT]]))
                if {label.casefold() for label in result.labels} == expected_labels:
                    names.append(name)
        return names

    async def measure_features(self, name: str, texts: list[str]) -> Features:
        """Return the model's vectors for `texts`, its vector for the fixed probe text, and the seconds taken."""
        remote = self._get_deployment(name).remote
        max_length = (await remote.get_info()).max_length
        started_at = time.perf_counter()
        probe, *vectors = await self._call_model(name, remote, [_PROBE_TEXT, *texts], max_length)
        seconds = time.perf_counter() - started_at
        return {"vectors": np.array(vectors), "probe": probe.tolist(), "max_length": max_length, "seconds": seconds}

    async def compute_vectors(
        self, name: str, trained_on: FeatureModel, texts: list[str], wait_for_replica: bool = False
    ) -> np.ndarray:
        """Return the model's vectors for `texts`. Raise FeatureModelChangedError if it is not the model `trained_on`.

        Each call includes a fixed probe text, whose vector identifies the model of the replica that answers.
        """
        try:
            deployment = self._get_deployment(name)
            remote = deployment.remote if wait_for_replica else deployment.remote_fail_fast
            vectors = await self._call_model(name, remote, [_PROBE_TEXT, *texts], trained_on.max_length)
        except BadRequestError as error:
            raise FeatureModelChangedError(f"{name} cannot give its features: {error}") from None
        probe = vectors[0]
        expected = np.array(trained_on.probe)
        max_distance = _PROBE_TOLERANCE * np.linalg.norm(expected)
        if probe.shape != expected.shape or np.linalg.norm(probe - expected) > max_distance:
            raise FeatureModelChangedError(f"{name} is not the model that the stand-in was trained on")
        return vectors[1:]

    def _get_deployment(self, name: str) -> Deployment[Any]:
        if name not in self.kinds:
            raise BadRequestError(f"model: the embedders and classifiers are {list(self.kinds)}")
        if name not in self._deployments:
            raise UnavailableError(f"{name} is down; /health says why")
        return self._deployments[name]

    async def _call_model(self, name: str, remote: Any, texts: list[str], max_length: int) -> np.ndarray:
        """Return a classifier's logits or an embedder's vectors. Truncate each text's end, as in training."""
        if self.kinds[name] == "classifier":
            classifier: ClassifierApi = remote
            inputs = [[text] for text in texts]
            request = ClassifyRequest(inputs=inputs, max_length=max_length, truncate="end", raw_scores=True)
            return np.array((await classifier.classify(request)).scores, np.float32)
        embedder: EmbedderApi = remote
        result = await embedder.embed(EmbedRequest(texts=texts, max_length=max_length, truncate="end"))
        if any(result.lengths[index] < max_length for index in result.truncated):
            raise BadRequestError(f"it truncates texts before {max_length} tokens")
        return result.vectors
