"""A verifier in the test's own process: fake models, a real ledger, and shortcuts to the ledger's calls."""

import uuid
from collections import Counter

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.audit.queues import DIFFERS, AuditResult, Draw
from deployments.cascade.audit.snapshot import SnapshotCursor
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.verifier import VerifierConfig
from deployments.operations.verification import Verification
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.fingerprint import ANY_TASK, LoadedModel, ModelFingerprint
from deployments.schemas.verification.messages import LabelPrediction, PredictionBatch, Prompt
from tests.support.checkpoints import build_published_thresholds
from tests.support.fakes import BlockingProxy, FakeDeployment, build_registry

CERTIFICATE = Certificate.model_validate(build_published_thresholds("base/model"))


def build_verifier_config(certificate=CERTIFICATE, **options):
    """Return a verifier whose task `published` has `certificate`."""
    models = {"stand_in": {"model": "base/model", "quantization": "nf4"}, "reference": {"model": "base/model"}}
    return VerifierConfig(**models | {"tasks": {"published": {"certificate": certificate}}} | options)


def build_prompt(text, **options):
    """Return `text` as `messages`, the form that published certificates cover."""
    return Prompt(messages=[{"role": "user", "content": text}], **options)


def build_fingerprint(quantization="none", dtype="bfloat16"):
    return ModelFingerprint(
        weights="", tokenizer="", quantization=quantization, dtype=dtype, template="", answer_ids=[], probes=[]
    )


def open_ledger(state_directory, certificate=CERTIFICATE, **options):
    """Return a ledger for the verifier `v`, whose methods block."""
    return BlockingProxy(Ledger(state_directory, {"v": build_verifier_config(certificate, **options)}))


def read_snapshot(ledger, verifier="v"):
    return ledger.read_snapshot(verifier, SnapshotCursor(), "")


def build_draw(prompt_hash=None, certificate=CERTIFICATE):
    return Draw(uuid.uuid4().hex, certificate.calibration_hash, 0.05, "YES", prompt_hash or uuid.uuid4().hex)


def run_audits(ledger, answers, prompt_hashes=None, certificate=CERTIFICATE, task="published"):
    """Audit one served YES for each of the reference's `answers`. An answer of None leaves its ticket open."""
    draws = [build_draw(prompt_hash, certificate) for prompt_hash in prompt_hashes or [None] * len(answers)]
    tickets = ledger.open_audits("v", task, draws)
    outcomes = {ticket: DIFFERS if answer == "NO" else answer for ticket, answer in zip(tickets, answers, strict=True)}
    ledger.close_audits("v", {ticket: AuditResult(outcome) for ticket, outcome in outcomes.items() if outcome})
    return tickets


class FakeScorer:
    """A replica whose YES-minus-NO logit for a prompt is `get_margin(text)`, which may raise."""

    def __init__(self, config, get_margin, quantization="none"):
        self.get_margin = get_margin
        self.scored_texts = []
        fingerprints = dict.fromkeys([ANY_TASK, *config.tasks], build_fingerprint(quantization))
        self.model = LoadedModel(source="", fingerprints=fingerprints)

    async def score_prompts(self, prompts, _definitions=None, _thresholds=None):
        predictions = [LabelPrediction.from_signed_margin(self.get_margin(prompt.text)) for prompt in prompts]
        self.scored_texts += [prompt.text for prompt in prompts]
        return PredictionBatch(predictions, self.model)

    async def get_fingerprint(self, task):
        return self.model.fingerprints[task]

    async def describe(self):
        return {}


class CountingLedger:
    """Forwards to a ledger, and counts the calls of each method."""

    def __init__(self, ledger):
        self._ledger = ledger
        self.call_counts = Counter()

    def __getattr__(self, method):
        self.call_counts[method] += 1
        return getattr(self._ledger, method)


def build_router(ledger, config, stand_in=None, reference=None, embedder=None):
    """Return one router's verification operation, for the verifier `v` and the embedder `e`."""
    targets = {"ledger": ledger, "v": stand_in, "v-reference": reference, "e": embedder}
    deployments = {name: FakeDeployment(target) for name, target in targets.items() if target}
    return Verification(build_registry({"v": config, "e": EmbedderConfig(model="e")}, deployments))
