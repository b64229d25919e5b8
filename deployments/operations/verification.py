"""Verification. Each verifier's logic is a `Cascade`; this selects the one that a request names."""

from functools import partial

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.audit.snapshot_cache import SnapshotCache
from deployments.cascade.cascade import Cascade
from deployments.cascade.reference.base import Reference
from deployments.cascade.reference.endpoint import EndpointReference
from deployments.cascade.reference.replica import ReplicaReference
from deployments.cascade.scorer_client import ScorerClient
from deployments.cascade.stages.features import FeatureModels
from deployments.cascade.status import list_task_statuses
from deployments.common.concurrency import gather_or_cancel
from deployments.common.errors import NotFoundError, ServiceError
from deployments.config.models.verifier import EndpointConfig, VerifierConfig, get_reference_name
from deployments.operations.registry import ModelRegistry
from deployments.schemas.deployment import LEDGER, Deployment
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.messages import (
    Features,
    FeaturesRequest,
    ItemError,
    ItemResult,
    Prompt,
    TaskStatus,
    Verdict,
    Verdicts,
    VerifyMany,
    VerifyOne,
)


class Verification:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._features = FeatureModels(registry.models, registry.deployments)
        self.endpoints: dict[str, EndpointReference] = {}  # by the name that /health gives each
        self.cascades = {
            name: self._build_cascade(name, config)
            for name, config in registry.models.items()
            if isinstance(config, VerifierConfig)
        }

    def get_cascade(self, model: str | None) -> Cascade:
        """Return the `Cascade` that serves the verifier `model`, or the first verifier if `model` is None."""
        return self.cascades[self._registry.resolve_model(model, "verifier")]

    async def verify(self, request: VerifyOne | VerifyMany) -> Verdict | Verdicts:
        if isinstance(request, VerifyOne):
            [verdict] = await self.verify_prompts([request], request.model)
            return verdict
        results = await self._run_cascade(
            request.get_prompts(), request.model, request.allow_partial, request.wait_for_audits
        )
        return _format_results(results, request.wait_for_audits)

    async def verify_prompts(self, prompts: list[Prompt], model: str | None) -> list[Verdict]:
        """Return a verdict for each prompt, or raise the first item's error."""
        return _select_verdicts(await self._run_cascade(prompts, model))

    async def list_statuses(self) -> list[TaskStatus]:
        reports = await gather_or_cancel(*map(list_task_statuses, self.cascades.values()))
        return [status for report in reports for status in report]

    async def get_certificate(self, certificate_id: str) -> Certificate:
        ledger: Deployment[Ledger] | None = self._registry.deployments.get(LEDGER)
        certificate = await ledger.remote.get_certificate(certificate_id) if ledger else None
        if certificate is None:
            raise NotFoundError("no certificate has that id")
        return certificate

    async def measure_features(self, request: FeaturesRequest) -> Features:
        """Return an embedder's or a classifier's output vectors, on which a cheap stand-in model is trained."""
        self._registry.check_count_limit(request.inputs, "inputs")
        return await self._features.measure_features(request.model, request.inputs)

    async def _run_cascade(
        self, prompts: list[Prompt], model: str | None, allow_partial: bool = False, wait_for_audits: bool = False
    ) -> list[ItemResult]:
        """Return each prompt's verdict or error, and record metrics. Without `allow_partial`, raise the first error."""
        cascade = self.get_cascade(model)
        self._registry.check_count_limit(prompts, "items")
        with self._registry.observe_request(cascade.name):
            results = await cascade.verify_prompts(prompts, allow_partial, wait_for_audits)
            self._registry.observer.record_decisions(cascade.name, _select_verdicts(results))
            if not allow_partial:
                _raise_first_error(results, wait_for_audits)
        return results

    def _build_cascade(self, name: str, config: VerifierConfig) -> Cascade:
        """Connect a verifier to its models and the audit ledger. Add an HTTP reference model to `self.endpoints`."""
        deployments = self._registry.deployments
        snapshots = SnapshotCache(name, config, deployments[LEDGER])
        stand_in = ScorerClient(deployments[name], config.stand_in.source) if config.stand_in else None
        reference: Reference
        if isinstance(config.reference, EndpointConfig):
            observe_call = partial(self._registry.observer.record_request, get_reference_name(name))
            endpoint = EndpointReference(config.reference, config, observe_call, snapshots.register_reference)
            self.endpoints[get_reference_name(name)] = endpoint
            reference = endpoint
        else:
            reference = ReplicaReference(deployments[get_reference_name(name)], config.reference.source)
        return Cascade(name, config, stand_in, reference, self._features, deployments[LEDGER], snapshots)


def _select_verdicts(results: list[ItemResult]) -> list[Verdict]:
    """Return the verdicts in `results`, omitting the items that failed."""
    return [result.outcome for result in results if not isinstance(result.outcome, ServiceError)]


def _raise_first_error(results: list[ItemResult], include_calls: bool) -> None:
    """Raise the first failed item's error, if any. For a batch, its response body also has every item's result."""
    for index, result in enumerate(results):
        if isinstance(result.outcome, ServiceError):
            error = result.outcome.add_item_index(index, len(results))
            if len(results) > 1:
                error.response_fields = _format_results(results, include_calls)
            raise error


def _format_results(results: list[ItemResult], include_calls: bool) -> Verdicts:
    """Return a batch's response body. `include_calls` adds `reference_calls` and `audited` to each item, in place."""
    items: list[Verdict | ItemError] = []
    for outcome, reference_calls, is_audited in results:
        item = ItemError(error=str(outcome), code=outcome.code) if isinstance(outcome, ServiceError) else outcome
        if include_calls:
            item["reference_calls"] = reference_calls
            item["audited"] = is_audited
        items.append(item)
    return {"results": items}
