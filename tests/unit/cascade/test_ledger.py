"""The ledger's audit queues, the certificate in force, and faults of the store."""

import sqlite3
import time
from contextlib import closing

import pytest

from deployments.cascade.audit.queues import BACKLOG_WAIT_S, DIFFERS, LEASE_S, LOST, AuditResult
from deployments.cascade.audit.store import Store
from deployments.common.errors import UnavailableError
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.fingerprint import LoadedModel
from tests.support.cascade.verifier import (
    CERTIFICATE,
    build_draw,
    build_fingerprint,
    open_ledger,
    read_snapshot,
    run_audits,
)
from tests.support.checkpoints import build_published_thresholds

LOADED, RECONFIGURED = (
    Certificate.model_validate(build_published_thresholds("base/model", tau_yes=tau)) for tau in (1, 2)
)


@pytest.fixture
def set_elapsed_s(monkeypatch):
    start = time.time()
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: start + seconds)


def get_active_id(ledger):
    return read_snapshot(ledger).deployed.certificates["published"].id


def test_audits_count_once_in_draw_order(tmp_path):
    ledger = open_ledger(tmp_path)
    first_ticket, *_ = run_audits(ledger, [None, "NO", "YES"])
    assert not ledger.get_monitors()
    for outcome in ("YES", DIFFERS):
        ledger.close_audits("v", {first_ticket: AuditResult(outcome)})
    [monitor] = open_ledger(tmp_path).get_monitors().values()
    assert (monitor.audits, monitor.disagreements) == (3, 1)


def test_stalled_backlog_and_lost_audits_disable_only_their_task(tmp_path, set_elapsed_s):
    ledger = open_ledger(tmp_path, audit={"max_backlog": 4, "timeout_s": 100})
    tickets = run_audits(ledger, [None] * 4)
    assert ledger.open_audits("v", "published", [build_draw()]) == []
    assert run_audits(ledger, ["YES"], task="other")
    for seconds, expected_errors in [
        (BACKLOG_WAIT_S / 2, {}),
        (50, {"published": "4 audits are waiting"}),
        (150, {"published": "4 of the last 4 audits were lost"}),
        (250, {}),
    ]:
        set_elapsed_s(seconds)
        ledger.renew_audits("v", tickets)
        assert read_snapshot(ledger).audit_errors == expected_errors


def test_finished_audits_behind_a_slow_one_are_no_backlog(tmp_path):
    ledger = open_ledger(tmp_path, audit={"max_backlog": 4})
    run_audits(ledger, [None, *["YES"] * 10])
    assert ledger.open_audits("v", "published", [build_draw()])


def test_orphaned_audits_neither_delay_an_alarm_nor_count_as_lost(tmp_path, set_elapsed_s):
    ledger = open_ledger(tmp_path)
    run_audits(ledger, [None] * 5 + ["NO"] * 10)
    assert not read_snapshot(ledger).alarms
    set_elapsed_s(LEASE_S + 2)
    snapshot = read_snapshot(ledger)
    assert (snapshot.alarms, snapshot.audit_errors) == ({CERTIFICATE.calibration_hash: {"YES"}}, {})


def test_lost_audit_reaches_no_monitor(tmp_path):
    ledger = open_ledger(tmp_path)
    run_audits(ledger, [LOST] * 3)
    assert not ledger.get_monitors()


def test_alarm_log_line_names_the_task(tmp_path, capfd):
    run_audits(open_ledger(tmp_path), ["NO"] * 10)
    log = capfd.readouterr().err
    assert "drift in task published" in log and "YES decisions now escalate at every alpha" in log


def test_loaded_certificate_lasts_until_the_config_names_another(tmp_path):
    open_ledger(tmp_path).install_certificate("v", "published", LOADED)
    assert get_active_id(open_ledger(tmp_path)) == LOADED.id
    ledger = open_ledger(tmp_path, RECONFIGURED)
    assert get_active_id(ledger) == RECONFIGURED.id
    assert ledger.get_certificate(LOADED.id).id == LOADED.id


def test_two_ledgers_on_one_store_keep_their_own_certificate_and_models(tmp_path):
    live_ledger = open_ledger(tmp_path)
    new_ledger = open_ledger(tmp_path, RECONFIGURED)
    live_model, new_model = (LoadedModel(source="a", fingerprints={task: build_fingerprint()}) for task in "xy")
    live_ledger.register_model("v", "reference", live_model)
    new_ledger.register_model("v", "reference", new_model)
    assert (get_active_id(live_ledger), get_active_id(new_ledger)) == (CERTIFICATE.id, RECONFIGURED.id)
    assert read_snapshot(live_ledger).deployed.models == {"reference": live_model}
    live_ledger.install_certificate("v", "published", LOADED, None, "")
    assert (get_active_id(live_ledger), get_active_id(new_ledger)) == (LOADED.id, RECONFIGURED.id)


def test_snapshot_update_omits_what_the_router_has(tmp_path):
    ledger = open_ledger(tmp_path)
    run_audits(ledger, ["NO"])
    first = read_snapshot(ledger)
    run_audits(ledger, ["NO", "NO"])
    second = ledger.read_snapshot("v", first.cursor, "")
    assert (len(first.overruled), len(second.overruled), second.deployed) == (1, 2, None)


def test_deleted_or_newer_store_is_not_reset(tmp_path):
    ledger = open_ledger(tmp_path)
    read_snapshot(ledger)
    with closing(sqlite3.connect(tmp_path / "audit.sqlite3")) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(UnavailableError, match="later release"):
        read_snapshot(ledger)
    (tmp_path / "audit.sqlite3").unlink()
    with pytest.raises(UnavailableError, match="emptied"):
        read_snapshot(ledger)


@pytest.mark.parametrize("error_type", [TypeError, ValueError, sqlite3.ProgrammingError])
def test_programming_error_is_not_reported_as_a_damaged_store(tmp_path, error_type):
    with pytest.raises(error_type), Store(tmp_path).open_transaction():
        raise error_type


def test_damaged_monitor_is_named(tmp_path):
    ledger = open_ledger(tmp_path)
    run_audits(ledger, ["YES"])
    with closing(sqlite3.connect(tmp_path / "audit.sqlite3", isolation_level=None)) as connection:
        connection.execute("UPDATE monitors SET state = '[1'")
    with pytest.raises(UnavailableError, match="a drift monitor is damaged"):
        ledger.get_monitors()
