"""Raising and clearing drift alarms, and the ledger under retried writes and a lost store."""

import json

import numpy as np
import pytest

from deployments.cascade.calibration.calibrate import Record, calibrate
from deployments.cascade.stats.monitor import Monitor
from deployments.cascade.stats.overlap import compute_sketch, estimate_overlap
from deployments.common.errors import UnavailableError
from deployments.schemas.verification.certificate import Certificate
from tests.support.cascade.verifier import CERTIFICATE, build_draw, open_ledger, read_snapshot, run_audits
from tests.support.checkpoints import build_published_thresholds


def generate_bursts(rng, risk, audit_count):
    """Return the reference's answers and the prompt hashes. A fifth of the prompts repeat up to 60 times in a row."""
    copy_counts = np.where(rng.random(audit_count) < 0.2, rng.integers(2, 60, audit_count), 1)
    prompt_ids = np.repeat(np.arange(audit_count), copy_counts)[:audit_count]
    answers = np.where(rng.random(audit_count) < risk, "NO", "YES")[prompt_ids]
    return answers.tolist(), list(map(str, prompt_ids))


def count_audits_until_alarm(answers):
    """Return the audit count at which a monitor without deduplication alarms, or None if it never does."""
    monitor = Monitor(0.05)
    for audit_count, answer in enumerate(answers, 1):
        if monitor.record(answer == "NO") or monitor.alarmed:
            return audit_count
    return None


def test_repeated_prompts_below_alpha_rarely_alarm(tmp_path):
    rng = np.random.default_rng(6)
    alarms = []
    baseline_alarms = []
    for trial in range(120):
        ledger = open_ledger(tmp_path / str(trial))
        answers, prompt_hashes = generate_bursts(rng, 0.045, 500)
        run_audits(ledger, answers, prompt_hashes)
        alarms.append(bool(read_snapshot(ledger).alarms))
        baseline_alarms.append(count_audits_until_alarm(answers) is not None)
    print(f"false alarms {np.mean(alarms):.1%}; without deduplication {np.mean(baseline_alarms):.1%}")
    assert np.mean(alarms) <= 0.025
    assert np.mean(baseline_alarms) > 0.2


def test_retries_do_not_delay_drift_detection(tmp_path):
    rng = np.random.default_rng(7)
    delays = []
    for trial in range(30):
        ledger = open_ledger(tmp_path / str(trial))
        answers = np.where(rng.random(400) < 0.2, "NO", "YES").tolist()
        for start in range(0, len(answers), 10):
            end = start + 10
            run_audits(ledger, answers[start:end] + ["NO"] * 10, [*map(str, range(start, end)), *["retried"] * 10])
            if read_snapshot(ledger).alarms:
                break
        delays.append((end, count_audits_until_alarm(answers)))
    delay, baseline_delay = np.median(delays, axis=0)
    print(f"detected within {delay:.0f} audits of new prompts; without retries, {baseline_delay:.0f}")
    assert delay <= baseline_delay + 10


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (range(1, 2500), range(2500)),
        (range(1500, 4000), range(2500)),
        (range(500), range(2500)),
        (range(3000, 3500), range(2500)),
        (range(2500), range(300)),
    ],
)
def test_sketches_estimate_overlap(new, old):
    estimate = estimate_overlap(compute_sketch(map(str, new)), compute_sketch(map(str, old)))
    assert estimate == pytest.approx(len(set(new) & set(old)) / len(new), abs=3 * np.sqrt(len(old) / len(new) / 512))


def build_certificate(row_ids, has_hashes=True, has_sketch=True):
    records = []
    for row_id in row_ids:
        decision = "YES" if row_id * row_id % 7 < 3 else "NO"
        records.append(Record(str(row_id) if has_hashes else "", decision, 1 + row_id / 1e4, decision))
    content = calibrate(records, task="published").certificate.model_dump(exclude_unset=True)
    if not has_sketch:
        content["calibration"]["rows_sketch"] = None
    return Certificate.model_validate(content)


@pytest.mark.parametrize(("has_hashes", "has_sketch"), [(True, True), (False, True), (True, False)])
def test_alarm_is_cleared_only_by_mostly_new_rows(tmp_path, has_hashes, has_sketch):
    ledger = open_ledger(tmp_path)
    alarmed_certificate = build_certificate(range(2500), has_hashes, has_sketch)
    ledger.install_certificate("v", "published", alarmed_certificate)
    run_audits(ledger, ["NO"] * 10, certificate=alarmed_certificate)

    def is_alarmed_after_recalibration(row_ids):
        certificate = build_certificate(row_ids, has_hashes)
        ledger.install_certificate("v", "published", certificate)
        return "YES" in read_snapshot(ledger).alarms.get(certificate.calibration_hash, ())

    assert is_alarmed_after_recalibration(range(1, 2500))
    assert not is_alarmed_after_recalibration(range(2000, 4400))
    assert is_alarmed_after_recalibration(range(600, 3000)) or not has_sketch


def test_edited_published_certificate_keeps_alarm(tmp_path):
    ledger = open_ledger(tmp_path)
    edited = Certificate.model_validate(build_published_thresholds("base/model", tau_yes=0.07))
    run_audits(ledger, ["NO"] * 10)
    ledger.install_certificate("v", "published", edited)
    assert "YES" in read_snapshot(ledger).alarms[edited.calibration_hash]


def test_emptied_store_is_detected_and_restored_backup_keeps_alarms(tmp_path):
    ledger = open_ledger(tmp_path)
    store = tmp_path / "audit.sqlite3"
    read_snapshot(ledger)
    backup = store.read_bytes()
    run_audits(ledger, ["NO"] * 10)
    store.write_bytes(b"")
    with pytest.raises(UnavailableError, match="emptied"):
        read_snapshot(open_ledger(tmp_path))
    store.write_bytes(backup)
    assert read_snapshot(open_ledger(tmp_path)).alarms == {CERTIFICATE.calibration_hash: {"YES"}}


def test_retried_writes_are_idempotent_across_restarts(tmp_path):
    draws = [build_draw(), build_draw()]
    assert open_ledger(tmp_path).open_audits("v", "t", draws) == [1, 2]
    assert open_ledger(tmp_path).open_audits("v", "t", draws) == [1, 2]

    entries = [{"prompt_hash": "h", "entry_id": name} for name in "abc"]
    first_ledger = open_ledger(tmp_path)
    second_ledger = open_ledger(tmp_path)
    first_ledger.append_log_entries(entries[:2])
    second_ledger.append_log_entries(entries)
    first_ledger.append_log_entries(entries)
    lines = (tmp_path / "decisions.jsonl").read_text().splitlines()
    assert [json.loads(line)["entry_id"] for line in lines] == ["a", "b", "c"]
