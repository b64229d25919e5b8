"""Resolves which certificate level applies to a prompt, and which stages it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.certificate import Certificate, StageThresholds
from deployments.schemas.verification.messages import QUANTIZED, Decision, Prompt, Reason


@dataclass(frozen=True)
class ResolvedPolicy:
    alpha: float
    certificate: Certificate | None = None
    stages: tuple[StageThresholds, ...] = ()
    max_miss_rates: Mapping[Decision, float] = field(default_factory=dict)
    blocking_reason: Reason | None = None  # why no stage's decision may be served, whatever its margin is


def resolve_policy(prompt: Prompt, config: VerifierConfig, snapshot: LedgerSnapshot, is_stale: bool) -> ResolvedPolicy:
    """Return the certified alpha and the stages for `prompt`, or a `blocking_reason` if it must escalate."""
    requested_alpha = prompt.alpha or config.default_alpha
    certificate = snapshot.certificates.get(prompt.task or "")
    certified_alpha = certificate.find_level(requested_alpha) if certificate else None
    blocking_reason: Reason
    if prompt.task and snapshot.read_error:
        blocking_reason = "audit_unavailable"
    elif certificate is None or certified_alpha is None or not certificate.supports_prompt_form(prompt.form):
        blocking_reason = "no_certificate"
    elif is_stale:
        blocking_reason = "stale_certificate"
    elif snapshot.stops_all_decisions(certificate):
        blocking_reason = "drift"
    else:
        policy = certificate.policies[certified_alpha]
        # A text longer than any training row skips the learned stages, since the reference might refuse it as too long.
        skips_learned = certificate.learned and len(prompt.text) > certificate.learned.max_characters
        stages = tuple(stage for stage in policy.stages if stage.name == QUANTIZED or not skips_learned)
        return ResolvedPolicy(certified_alpha, certificate, stages, policy.max_miss_rates)
    must_run_quantized = _must_report_quantized_margin(prompt, config, snapshot)
    stages = (StageThresholds(name=QUANTIZED, thresholds={}),) if must_run_quantized else ()
    return ResolvedPolicy(certified_alpha or requested_alpha, certificate, stages, blocking_reason=blocking_reason)


def _must_report_quantized_margin(prompt: Prompt, config: VerifierConfig, snapshot: LedgerSnapshot) -> bool:
    """Return whether the quantized model must run even though `prompt` escalates.

    It must for a YES/NO task with no chain, since a CERTA reply always has the quantized decision and margin.
    """
    if config.stand_in is None:
        return False
    if prompt.task is None:
        return True
    certificate = snapshot.certificates.get(prompt.task)
    return not snapshot.tasks.get_definition(prompt.task).labels and not (certificate and certificate.is_chain)
