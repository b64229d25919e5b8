"""The stages that run a certificate's learned heads in the router."""

import asyncio
import math
from collections import OrderedDict, defaultdict

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.cascade.stages.base import Stage, StageInput, StageResult
from deployments.cascade.stages.features import FeatureModelChangedError, FeatureModels
from deployments.cascade.stages.heads import Heads
from deployments.cascade.staleness import StalenessChecker
from deployments.common.errors import BadRequestError, DeadlineExceededError, OverloadedError, ServiceError
from deployments.schemas.deployment import Deployment
from deployments.schemas.verification.certificate import Certificate, Learned

_MAX_CACHE_BYTES = 4 << 30


class _DamagedWeightsError(Exception):
    """The weights in the audit store are not the ones that the certificate names."""


class LearnedStage(Stage):
    def __init__(self, features: FeatureModels, ledger: Deployment[Ledger], staleness: StalenessChecker) -> None:
        self._features = features
        self._ledger = ledger
        self._staleness = staleness
        self._heads_cache: OrderedDict[str, Heads] = OrderedDict()  # by certificate id, least recently used first

    async def validate_certificate(self, certificate: Certificate, weights: bytes | None) -> None:
        """Raise BadRequest unless `weights` are the certificate's and its feature models are the running ones."""
        if not (certificate.learned or weights):
            return
        await asyncio.to_thread(Heads.from_weights, certificate, weights or b"")
        feature_models = certificate.learned.feature_models if certificate.learned else {}
        try:
            for name, trained_on in feature_models.items():
                await self._features.compute_vectors(name, trained_on, [], wait_for_replica=True)
        except FeatureModelChangedError as error:
            raise BadRequestError(f"certificate: it would be stale, since {error}") from None

    async def predict(self, inputs: list[StageInput], snapshot: LedgerSnapshot) -> list[StageResult]:
        groups: dict[tuple[str | None, str], list[int]] = defaultdict(list)
        for index, item in enumerate(inputs):
            groups[item.prompt.task, item.stage_name].append(index)
        results = [StageResult(reason="stand_in_unavailable")] * len(inputs)
        for (_, stage_name), indices in groups.items():
            certificate = inputs[indices[0]].certificate
            if certificate and certificate.learned:
                texts = [inputs[index].prompt.text for index in indices]
                group_results = await self._predict_texts(certificate, certificate.learned, stage_name, texts, snapshot)
                for index, result in zip(indices, group_results, strict=True):
                    results[index] = result
        return results

    async def _predict_texts(
        self, certificate: Certificate, learned: Learned, stage_name: str, texts: list[str], snapshot: LedgerSnapshot
    ) -> list[StageResult]:
        """Run one learned stage on `texts`, and record whether it is stale. A failure sets each result's `reason`."""
        try:
            heads = await self._load_heads(certificate, learned.weights_sha256, snapshot)
            vectors = {}
            for name, trained_on in learned.feature_models.items():
                if name in learned.stages[stage_name]:
                    vectors[name] = await self._features.compute_vectors(name, trained_on, texts)
        except (FeatureModelChangedError, _DamagedWeightsError) as error:
            self._staleness.set_stage_fault(certificate, stage_name, str(error))
            return [StageResult(reason="stale_certificate")] * len(texts)
        except (OverloadedError, DeadlineExceededError):
            raise
        except ServiceError:
            return [StageResult(reason="stand_in_unavailable")] * len(texts)
        self._staleness.set_stage_fault(certificate, stage_name, None)
        scores = await asyncio.to_thread(heads.predict, stage_name, texts, vectors)
        labels = certificate.decisions
        rows = zip(scores.label_indices.tolist(), scores.margins.tolist(), scores.is_novel.tolist(), strict=True)
        return [
            StageResult(labels[label_index], margin, "novel_input" if is_novel else None)
            if math.isfinite(margin)
            else StageResult(reason="non_finite")
            for label_index, margin, is_novel in rows
        ]

    async def _load_heads(self, certificate: Certificate, weights_sha256: str, snapshot: LedgerSnapshot) -> Heads:
        """Return the certificate's heads from the cache, or else fetch and parse its weights."""
        if certificate.id in self._heads_cache:
            self._heads_cache.move_to_end(certificate.id)
            return self._heads_cache[certificate.id]
        weights = await self._ledger.remote_fail_fast.get_weights(weights_sha256)
        try:
            heads = await asyncio.to_thread(Heads.from_weights, certificate, weights)
        except BadRequestError:
            raise _DamagedWeightsError("its weights are damaged in the audit store; load it again") from None
        active_ids = {active.id for active in snapshot.certificates.values()}
        for replaced_id in self._heads_cache.keys() - active_ids:
            del self._heads_cache[replaced_id]
        self._heads_cache[certificate.id] = heads
        while sum(cached.nbytes for cached in self._heads_cache.values()) > _MAX_CACHE_BYTES:
            self._heads_cache.popitem(last=False)
        return heads
