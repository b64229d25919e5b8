"""Decides whether a certificate was calibrated on the task and the models that are running."""

from collections.abc import Collection

from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.cascade.reference.base import Reference
from deployments.cascade.scorer_client import ScorerClient, TaskNotDeployedError
from deployments.config.models.verifier import VerifierConfig
from deployments.config.published import PUBLISHED_TASK
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.fingerprint import LoadedModel, ModelFingerprint
from deployments.schemas.verification.messages import QUANTIZED

_PUBLISHED_METHODS = {"NF4": "nf4", "LLMINT8": "int8", "INT8": "int8"}
_UNCHECKED = "it cannot be checked, since the stand-in is down or a model does not have this task yet"


class StalenessChecker:
    """Each `check_` method returns why the task's certificate in force is stale, or None if it is not."""

    def __init__(
        self,
        config: VerifierConfig,
        stand_in: ScorerClient | None,
        reference: Reference,
        feature_model_names: Collection[str],
    ) -> None:
        self._config = config
        self._stand_in = stand_in
        self._reference = reference
        self._feature_model_names = feature_model_names
        self._stage_faults: dict[str, dict[str, str]] = {}  # by certificate id and stage name

    async def check_reference(self, task: str, snapshot: LedgerSnapshot) -> str | None:
        """Return why `task`'s certificate is stale for the task or the reference model, or None.

        Each stand-in stage checks its own model when it runs.
        """
        return await self._compare_models(task, snapshot, stand_in=None)

    async def check_stand_in_reply(self, task: str, snapshot: LedgerSnapshot, model: LoadedModel) -> str | None:
        """Return why `task`'s certificate is stale for the reference model or the quantized `model`, or None."""
        fingerprint = snapshot.tasks.get_fingerprint(task, model)
        return await self._compare_models(task, snapshot, fingerprint) if fingerprint else _UNCHECKED

    async def check_all_models(self, task: str, snapshot: LedgerSnapshot) -> str | None:
        """Return why `task`'s certificate is stale, or None. Use last known fingerprints, so that no model is woken."""
        certificate = snapshot.certificates.get(task)
        if certificate is None or snapshot.read_error:
            return None
        stand_in = None
        if self._stand_in and QUANTIZED in certificate.stage_names:
            try:
                registered_model = snapshot.models.get("stand_in")
                stand_in = await self._stand_in.get_latest_fingerprint(task, snapshot.tasks, registered_model)
            except TaskNotDeployedError:
                return _UNCHECKED
            if stand_in is None:
                return _UNCHECKED
        return await self._compare_models(task, snapshot, stand_in) or self._get_learned_stage_fault(certificate)

    def set_stage_fault(self, certificate: Certificate, stage_name: str, fault: str | None) -> None:
        """Record `fault` as the reason why a learned stage is stale. None clears it."""
        if fault:
            self._stage_faults.setdefault(certificate.id, {})[stage_name] = fault
        else:
            self._stage_faults.get(certificate.id, {}).pop(stage_name, None)

    def clear_stage_faults(self, certificate: Certificate) -> None:
        self._stage_faults.pop(certificate.id, None)

    async def _compare_models(
        self, task: str, snapshot: LedgerSnapshot, stand_in: ModelFingerprint | None
    ) -> str | None:
        """Return why `task`'s certificate is stale, or None if it is valid or missing, or the ledger is unreadable."""
        certificate = snapshot.certificates.get(task)
        if certificate is None or snapshot.read_error:
            return None
        try:
            reference = await self._reference.get_latest_fingerprint(
                task, snapshot.tasks, snapshot.models.get("reference")
            )
        except TaskNotDeployedError:
            return _UNCHECKED
        return get_stale_reason(certificate, task, self._config, stand_in, reference)

    def _get_learned_stage_fault(self, certificate: Certificate) -> str | None:
        """Return why one of `certificate`'s learned stages is stale, or None."""
        for name in certificate.learned.feature_models if certificate.learned else ():
            if name not in self._feature_model_names:
                return f"the config has no embedder or classifier named {name}"
        return next(iter(self._stage_faults.get(certificate.id, {}).values()), None)


def get_stale_reason(
    certificate: Certificate,
    task: str,
    config: VerifierConfig,
    stand_in: ModelFingerprint | None,
    reference: ModelFingerprint | None,
) -> str | None:
    """Return why `certificate` is not valid for this task and these models, or None if it is valid.

    If `stand_in` is None, the quantized model is not checked. If `reference` is None, because it is down and has never
    registered, its config is checked instead.
    """
    configured_dtype = getattr(config.reference, "dtype", None) or "float32"
    reference_dtype = reference.dtype if reference else configured_dtype
    if certificate.task not in (None, task):
        return f"it was calibrated for the task {certificate.task}"
    if task in config.tasks and config.tasks[task].labels != certificate.labels:
        return f"it was calibrated for the labels {certificate.decisions}"
    if QUANTIZED in certificate.stage_names and not config.stand_in:
        return "it needs a quantized stand-in, and the verifier has none"
    if certificate.fingerprint:
        calibrated_reference = (certificate.base_model, certificate.fingerprint.reference.dtype)
        if reference is None and calibrated_reference != (config.reference.model, reference_dtype):
            return "the reference is down, and its config is not the one that was calibrated"
        return certificate.fingerprint.describe_change(stand_in, reference)
    if certificate.id in config.accept_unfingerprinted:
        return None
    if certificate.format_version:
        reason: str | None = "its records carried no fingerprint"
    else:
        reason = _find_published_mismatch(certificate, task, config, stand_in, reference_dtype)
    return reason and f"{reason}; to serve it anyway, add '{certificate.id}' to accept_unfingerprinted"


def _find_published_mismatch(
    certificate: Certificate, task: str, config: VerifierConfig, stand_in: ModelFingerprint | None, reference_dtype: str
) -> str | None:
    """Return how a published CERTA file, which has no fingerprint, differs from the running models, or None."""
    base_model = certificate.base_model
    stand_in_name = config.stand_in.model if config.stand_in else ""
    if config.reference.model != base_model or stand_in_name not in (base_model, config.certa):
        return f"it was calibrated on {base_model}"
    if stand_in and _PUBLISHED_METHODS.get((certificate.method or "").upper()) != stand_in.quantization:
        return f"it was calibrated for {certificate.method}"
    if reference_dtype != "bfloat16" or (stand_in and stand_in.dtype != "bfloat16"):
        return "published thresholds were calibrated in bfloat16"
    if certificate.answer_tokens != config.get_answer_tokens(task):
        return f"its answer tokens are {certificate.answer_tokens}"
    if task not in config.tasks or config.tasks[task].template is not None:
        return "published thresholds hold for whole prompts, not for a template"
    configured = config.tasks[task].certificate
    is_configured_as_published = configured is not None and configured.format_version is None
    if not (is_configured_as_published or (config.certa and task == PUBLISHED_TASK)):
        return "published thresholds must be named in the task's config, which selects CERTA's rendering of messages"
    return None
