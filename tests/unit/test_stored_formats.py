"""What users have stored must open in every later release. Never edit the files in tests/stored; add to them."""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from deployments.cascade.audit.ledger import Ledger
from deployments.config import hub, loader
from deployments.config.application import UnavailableModel
from deployments.config.base import CheckpointConfig
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.certificate import read_certificate
from tests.support import checkpoints
from tests.support.cascade.colors import FakeModels, make_text, verify_texts
from tests.support.cascade.verifier import build_router, read_snapshot
from tests.support.cluster import ROOT
from tests.support.fakes import BlockingProxy

STORED = ROOT / "tests" / "stored"
_CHECK_FINGERPRINT_SCRIPT = """
import asyncio, pathlib, sys
from deployments.config.loader import load_config
from deployments.engine.device import Device
from deployments.models.label_scoring.model import LabelScoringModel
verifier = load_config(pathlib.Path(sys.argv[1]), ["verifier"]).models["verifier"]
verifier = verifier.model_copy(update={"tasks": {"passage-question": verifier.tasks["passage-question"]}})
model = LabelScoringModel(verifier.stand_in, Device.claim(1, 0), verifier)
asyncio.run(model.warm_up())
running = asyncio.run(model.score_prompts([])).model.fingerprints["passage-question"]
change = verifier.tasks["passage-question"].certificate.fingerprint.stand_in.describe_change(running)
assert change is None, change
"""


def test_format_1_keeps_its_id_and_its_alarm(tmp_path):
    certificate = read_certificate(STORED / "certificate-1.json")
    with closing(sqlite3.connect(tmp_path / "audit.sqlite3")) as store:
        store.executescript((STORED / "audit-1.sql").read_text())
    config = VerifierConfig(stand_in={"model": "a"}, reference={"model": "a"}, tasks={"passage-question": {}})
    snapshot = read_snapshot(BlockingProxy(Ledger(tmp_path, {"verifier": config})), "verifier")
    assert snapshot.deployed.certificates["passage-question"].id == certificate.id == "4c2ac8820aa5e62d"
    assert snapshot.alarms == {certificate.calibration_hash: {"YES"}}


@pytest.mark.hub
@pytest.mark.parametrize("configs", [ROOT / "configs", STORED / "configs-1"])
def test_each_shipped_certificate_is_accepted_on_other_kernels(configs):
    older_cpu = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"}
    subprocess.run(
        [sys.executable, "-c", _CHECK_FINGERPRINT_SCRIPT, configs / "default.yaml"],
        cwd=ROOT,
        env=os.environ | older_cpu,
        check=True,
    )


@pytest.mark.parametrize("name", ["default", "production"])
def test_first_release_configs_load(tmp_path, monkeypatch, name):
    checkpoints.build_certa_directory(tmp_path, "meta-llama/Meta-Llama-3-8B-Instruct")
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(CheckpointConfig, "validate_model_directory", lambda *_: None)
    monkeypatch.setenv("APPELLATE_API_KEY", "key")
    models = loader.load_config(STORED / "configs-1" / f"{name}.yaml").models
    available_kinds = [model.kind for model in models.values() if not isinstance(model, UnavailableModel)]
    assert available_kinds == ["embedder", "reranker", "llm-reranker", "staged", "generator", "verifier"]
    assert models["llm-reranker"].recipe.positive == "yes"  # from the recipes.yaml that was stored beside it


def test_format_2_keeps_its_id_and_its_chain():
    certificate = read_certificate(STORED / "certificate-2.json")
    assert (certificate.id, certificate.definition.template) == ("cd1da4d666d4af6b", "{text}")
    assert [stage.name for stage in certificate.policies[0.05].stages] == ["words", "e"]
    stored_learned = json.loads((STORED / "certificate-2.json").read_text())["learned"]
    assert certificate.learned.max_characters == stored_learned["most_characters"]
    assert json.loads(certificate.model_dump_json(exclude_unset=True))["learned"] == stored_learned


async def test_released_state_directory_serves_the_same_decisions(tmp_path, monkeypatch):
    """The expected values are those that the release gave on this store."""
    monkeypatch.setenv("APPELLATE_LOG_KEY", "stored-key")
    shutil.copy(STORED / "state-2" / "alarms.jsonl", tmp_path)
    (tmp_path / "audit.sqlite3").write_bytes(gzip.decompress((STORED / "state-2" / "audit.sqlite3.gz").read_bytes()))
    config = VerifierConfig(reference={"model": "big"}, audit={"rate": 0})
    router = build_router(Ledger(tmp_path, {"v": config}), config, reference=FakeModels(), embedder=FakeModels())
    verdicts = await verify_texts(router.cascades["v"], map(make_text, [9003, 9004, 9005, 9601]))
    assert [(v["decision"], v["stand_in"], v["reason"], round(v["margin"], 3)) for v in verdicts] == [
        ("red", "words", None, 1.201),
        ("green", "e", None, 6.431),
        ("lost", "words", "drift", 1.497),
        ("green", "words", "overruled", 1.782),
    ]
    [status] = await router.list_statuses()
    assert (status["certificate_id"], status["has_miss_rate_bound"]) == ("099c5376459bf879", False)
    audit_counts = {label: bound["audits"] for label, bound in status["levels"][0]["bounds"].items()}
    # The store holds one finished audit of `red` behind an orphaned one, which has timed out since.
    monkeypatch.setattr(time, "time", lambda: 4e9)
    [status] = await router.list_statuses()
    assert (audit_counts["green"], audit_counts["lost"], status["levels"][0]["bounds"]["red"]["audits"]) == (5, 16, 4)
