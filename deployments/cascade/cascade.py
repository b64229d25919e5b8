"""One verifier: a chain of stand-ins answers where a certificate allows, and the reference answers the rest."""

import asyncio
import uuid
from collections import defaultdict
from typing import Any

from deployments.cascade.audit.auditor import AuditBatch, Auditor, AuditRecord
from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.audit.queues import Draw
from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.cascade.audit.snapshot_cache import SnapshotCache
from deployments.cascade.policy import resolve_policy
from deployments.cascade.reference.base import Reference
from deployments.cascade.scorer_client import ScorerClient
from deployments.cascade.stages.base import Stage
from deployments.cascade.stages.features import FeatureModels
from deployments.cascade.stages.learned import LearnedStage
from deployments.cascade.stages.quantized import QuantizedStage
from deployments.cascade.staleness import StalenessChecker
from deployments.cascade.state import CascadeState
from deployments.common.context import current_request
from deployments.common.errors import BadRequestError, NotFoundError, ServiceError, UnavailableError
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.deployment import Deployment
from deployments.schemas.verification.messages import QUANTIZED, ItemResult, LabelPrediction, Prompt


class Cascade:
    def __init__(
        self,
        name: str,
        config: VerifierConfig,
        stand_in: ScorerClient | None,
        reference: Reference,
        features: FeatureModels,
        ledger: Deployment[Ledger],
        snapshots: SnapshotCache,
    ) -> None:
        self.name = name
        self.config = config
        self.stand_in = stand_in
        self.reference = reference
        self.features = features
        self.ledger = ledger
        self.snapshots = snapshots
        self.staleness = StalenessChecker(config, stand_in, reference, features.kinds)
        self.learned_stage = LearnedStage(features, ledger, self.staleness)
        self.quantized_stage = QuantizedStage(stand_in, self.staleness)
        self.auditor = Auditor(name, config.audit, ledger, reference, snapshots)

    @property
    def known_tasks(self) -> list[str]:
        """The task names as of the last read of the ledger."""
        return self.snapshots.latest.tasks.names

    async def verify_prompts(
        self, prompts: list[Prompt], allow_partial: bool = False, wait_for_audits: bool = False
    ) -> list[ItemResult]:
        """Return a verdict or an error for each prompt.

        Unless `allow_partial`, the caller fails the request if any item fails. A prompt that does not match its task
        then raises before any model runs.
        """
        # 1. Resolve each prompt's policy.
        snapshot = await self._get_snapshot(prompts)
        states, errors = await self._resolve_policies(prompts, snapshot, allow_partial)

        # 2. Run the stages, until each prompt is served or has none left.
        await self._run_stages(states, snapshot)

        escalations: asyncio.Future[dict[int, LabelPrediction]] = asyncio.get_running_loop().create_future()
        try:
            # 3. Sample audits. A task that cannot be audited escalates.
            audits = await self._sample_audits(states, snapshot, escalations)

            # 4. Ask the reference about the prompts that escalate.
            await self._ask_reference(states, snapshot, allow_partial)
        finally:
            escalations.set_result({state.item_index: state.reference_prediction for state in states})

        # 5. Log the decisions and build the results.
        await self._log_decisions(states)
        audit_call_counts = await _wait_for_call_counts(audits) if wait_for_audits else {}
        return _build_results(states, errors, audit_call_counts)

    async def _get_snapshot(self, prompts: list[Prompt]) -> LedgerSnapshot:
        """Return the audit ledger's state. If no prompt has a task, the cached state is returned, whatever its age."""
        has_task = self.config.default_task or any(prompt.task for prompt in prompts)
        return await self.snapshots.get_snapshot() if has_task else self.snapshots.latest

    async def _resolve_policies(
        self, prompts: list[Prompt], snapshot: LedgerSnapshot, allow_partial: bool
    ) -> tuple[list[CascadeState], dict[int, ServiceError]]:
        """Return a state for each valid prompt, and by item index the error of each invalid one."""
        states = []
        errors = {}
        # By task. The None key is for prompts with no task, which are never stale.
        stale_reasons: dict[str | None, str | None] = {None: None}
        for index, raw_prompt in enumerate(prompts):
            try:
                prompt = _assign_task(raw_prompt, snapshot)
            except ServiceError as error:
                if not allow_partial:
                    raise error.add_item_index(index, len(prompts)) from None
                errors[index] = error
                continue
            if prompt.task and prompt.task not in stale_reasons:
                stale_reasons[prompt.task] = await self.staleness.check_reference(prompt.task, snapshot)
            policy = resolve_policy(prompt, self.config, snapshot, is_stale=bool(stale_reasons[prompt.task]))
            states.append(CascadeState(index, prompt, policy))
        return states, errors

    async def _run_stages(self, states: list[CascadeState], snapshot: LedgerSnapshot) -> None:
        """Run each prompt's pending stand-in stages in batches, mutating `states`, until none is pending."""
        while any(state.pending_stages for state in states):
            batches: dict[Stage, list[CascadeState]] = defaultdict(list)
            for state in states:
                if state.pending_stages:
                    is_quantized = state.pending_stages[0].name == QUANTIZED
                    batches[self.quantized_stage if is_quantized else self.learned_stage].append(state)
            for stage, batch in batches.items():
                results = await stage.predict([state.get_next_input() for state in batch], snapshot)
                for state, result in zip(batch, results, strict=True):
                    state.apply_stage_result(result, snapshot)

    async def _sample_audits(
        self,
        states: list[CascadeState],
        snapshot: LedgerSnapshot,
        escalations: asyncio.Future[dict[int, LabelPrediction]],
    ) -> list[AuditBatch]:
        """Start the audits of a random sample, and escalate the prompts of each task whose audit is not working."""
        unaudited_tasks = set(snapshot.audit_errors)
        records: dict[str, list[AuditRecord]] = defaultdict(list)
        for state in states:
            # A miss rate is a share of all requests with a label, so escalated ones are sampled too. So is a task
            # whose audit is failing, since only a successful audit shows that it works again.
            # `reason` is why a prompt escalates, so None means that a stand-in serves it.
            is_eligible = state.reason is None or state.policy.max_miss_rates
            if state.prompt.task and is_eligible and self.auditor.should_sample():
                is_escalated = state.reason is not None or state.prompt.task in unaudited_tasks
                records[state.prompt.task].append(self._build_audit_record(state, is_escalated))
        audits = {
            task: self.auditor.start_audits(task, batch, snapshot, escalations) for task, batch in records.items()
        }
        for task, audit in audits.items():
            if not await asyncio.shield(audit.is_open):
                unaudited_tasks.add(task)
        for state in states:
            if state.reason is None and state.prompt.task in unaudited_tasks:
                state.reason = "audit_unavailable"
        return list(audits.values())

    def _build_audit_record(self, state: CascadeState, is_escalated: bool) -> AuditRecord:
        certificate = state.policy.certificate
        assert certificate is not None
        decision = state.decision if state.reason is None else None
        bound = certificate.get_bound_name(decision) if decision else None
        return AuditRecord(
            item_index=state.item_index,
            prompt=state.prompt,
            draw=Draw(uuid.uuid4().hex, certificate.calibration_hash, state.policy.alpha, bound, state.prompt_hash),
            stand_in_decision=decision,
            max_miss_rates=state.policy.max_miss_rates,
            is_escalated=is_escalated,
            log_entry=self._build_log_entry("audit", state) if self.config.decision_log else None,
        )

    async def _ask_reference(self, states: list[CascadeState], snapshot: LedgerSnapshot, allow_partial: bool) -> None:
        """Call the reference model for each escalated state (one with a `reason`), and set `reference_prediction`."""
        escalated = [state for state in states if state.reason]
        if not escalated:
            return
        prompts = [state.prompt for state in escalated]
        predictions = await self.reference.predict(prompts, snapshot.tasks)
        if not allow_partial and any(prediction.error for prediction in predictions):
            self.reference.retain_predictions(prompts, predictions, snapshot.tasks)
        for state, prediction in zip(escalated, predictions, strict=True):
            state.reference_prediction = prediction

    async def _log_decisions(self, states: list[CascadeState]) -> None:
        if not self.config.decision_log:
            return
        decided = [state for state in states if state.reference_prediction.error is None]
        await self.ledger.remote.append_log_entries([self._build_log_entry("decision", state) for state in decided])

    def _build_log_entry(self, event: str, state: CascadeState) -> dict[str, Any]:
        request_id = current_request.get().request_id
        return {"event": event, "request_id": request_id, "verifier": self.name, **state.build_log_entry()}


def _assign_task(prompt: Prompt, snapshot: LedgerSnapshot) -> Prompt:
    """Return `prompt` with its task set. An unknown task raises UnavailableError if the ledger is unreadable."""
    try:
        return snapshot.tasks.assign_task(prompt)
    except BadRequestError as error:
        if isinstance(error, NotFoundError) and snapshot.read_error:
            raise UnavailableError(f"{error}; loaded tasks cannot be read: {snapshot.read_error}") from None
        raise


async def _wait_for_call_counts(audits: list[AuditBatch]) -> dict[int, int]:
    """Wait for the audits to finish. Return, by item index, the reference calls that each made."""
    call_counts: dict[int, int] = {}
    for audit in audits:
        call_counts |= await asyncio.shield(audit.call_counts)
    return call_counts


def _build_results(
    states: list[CascadeState], errors: dict[int, ServiceError], audit_call_counts: dict[int, int]
) -> list[ItemResult]:
    results = {index: ItemResult(error) for index, error in errors.items()}
    for state in states:
        prediction = state.reference_prediction
        results[state.item_index] = ItemResult(
            outcome=prediction.error or state.build_verdict(),
            reference_calls=prediction.call_count + audit_call_counts.get(state.item_index, 0),
            is_audited=state.reason is None and state.item_index in audit_call_counts,
        )
    return [results[index] for index in range(len(results))]
