"""`appellate verify` against a fake service."""

import json
import os
import signal
import threading
import time
import tracemalloc

import pytest

from deployments.cli.main import main
from deployments.cli.verify import sender
from deployments.cli.verify.journal import Journal
from deployments.schemas.verification.fingerprint import hash_json
from deployments.tables.reading import read_rows
from deployments.tables.writing import write_rows
from tests.support.cascade.verify_service import FakeVerifyService

TEXTS = [f"{kind} {index}" for index in range(100) for kind in ("easy", "hard", "audit")]
DECISIONS = [text.upper() for text in TEXTS]
ESCALATED_TEXTS = TEXTS[1::3]


@pytest.fixture
def service(monkeypatch, tmp_path):
    monkeypatch.setattr(sender, "RETRY_DELAYS_S", (0, 0))
    monkeypatch.chdir(tmp_path)
    with FakeVerifyService() as fake_service:
        yield fake_service


@pytest.fixture
def run_verify(service, tmp_path):
    def run_command(texts, *arguments, suffix=".csv"):
        """Return the error message, or None for exit status 0."""
        if texts:
            write_rows(tmp_path / f"in{suffix}", [{"id": index, "text": text} for index, text in enumerate(texts)])
        try:
            main(["verify", f"in{suffix}", "--task=topic", f"--out=out{suffix}", f"--url={service.url}", *arguments])
        except SystemExit as error:
            return error.code
        return None

    return run_command


def read_column(path, column):
    return [row.get(column) for row in read_rows(path, [[column]])]


def fail_billing_at(service, failing_text):
    service.get_item_error = lambda text, attempt_index: (
        "insufficient_quota" if (text, attempt_index) == (failing_text, 0) else None
    )


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".xlsx"])
def test_bad_rows_get_an_error_and_the_rest_are_written(service, run_verify, tmp_path, capsys, suffix):
    codes = {"moderated": "prompt_refused", "vague": "no_label", "long": "context_length_exceeded"}
    service.get_item_error = lambda text, attempt_index: codes.get(text)
    service.get_request_error = lambda texts: (413, "too_large") if "huge" in texts else None
    message = run_verify(["", *codes, "huge", *TEXTS], suffix=suffix)
    lines = "1, 2, 3, 4, 5" if suffix == ".jsonl" else "2, 3, 4, 5, 6"
    assert f"5 rows have an error and no decision: line {lines};" in message
    assert read_column(tmp_path / f"out{suffix}", "decision") == [None] * 5 + DECISIONS
    errors = read_column(tmp_path / f"out{suffix}", "error")
    for error, expected in zip(errors[:5], ["text is missing", *codes.values(), "too_large"], strict=True):
        assert expected in error
    assert set(service.attempt_counts.values()) == {1}
    assert f"Reference calls: {service.reference_call_count}," in capsys.readouterr().out


def test_rerun_after_correcting_a_row_sends_only_that_row(service, run_verify, tmp_path):
    service.get_item_error = lambda text, attempt_index: "prompt_refused" if text == "moderated" else None
    assert "line 2, 3;" in run_verify(["", "moderated", *TEXTS, "hard 0"])
    assert b"hard" not in (tmp_path / "out.csv.journal").read_bytes()
    previous_counts = service.attempt_counts.copy()
    assert "line 2;" in run_verify(["moderated", "new", *TEXTS, "hard 0"])
    assert run_verify(["new", *TEXTS, "hard 0"]) is None
    assert service.attempt_counts - previous_counts == {"new": 1}
    assert previous_counts["hard 0"] == 2  # each row has its own decision
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


def test_transient_failures_are_retried_and_counted(service, run_verify, tmp_path, capsys):
    service.get_item_error = lambda text, attempt_index: "overloaded" if "7" in text and attempt_index < 1 else None
    request_errors = iter([(429, "overloaded")])
    service.get_request_error = lambda texts: next(request_errors, None)
    assert run_verify(TEXTS) is None
    assert read_column(tmp_path / "out.csv", "decision") == DECISIONS
    assert service.reference_call_count == 314
    output = capsys.readouterr().out
    assert "Reference calls: 314," in output
    assert "100 for escalated rows, 100 for audits of stand-in decisions, and 114 in attempts that failed" in output
    assert "Not counted" not in output


@pytest.mark.parametrize(
    ("task_change", "arguments", "expected_attempts"),
    [
        ({}, [], 1),
        ({"status": "audit_unavailable"}, [], 1),
        ({"certificate_id": "second"}, [], 2),
        ({"status": "drift"}, [], 2),
        ({}, ["--alpha=0.01"], 2),
    ],
)
def test_resume_resends_only_invalid_stand_in_results(
    service, run_verify, tmp_path, capsys, task_change, arguments, expected_attempts
):
    fail_billing_at(service, "hard 50")
    message = run_verify(TEXTS)
    assert "insufficient_quota" in message and "out.csv.journal" in message and "\n" not in message
    assert service.attempt_counts["hard 50"] == 1
    assert not (tmp_path / "out.csv").exists()
    service.task |= task_change
    assert run_verify(TEXTS, *arguments) is None
    assert read_column(tmp_path / "out.csv", "decision") == DECISIONS
    assert service.billed_counts == dict.fromkeys(ESCALATED_TEXTS, 1)
    assert service.attempt_counts["easy 0"] == expected_attempts
    assert f"Reference calls: {service.reference_call_count}," in capsys.readouterr().out


@pytest.mark.parametrize("change", [{"definition": {"template": "{text} Which?"}}, {"reference_id": "second"}])
def test_results_for_another_task_or_reference_are_not_reused(service, run_verify, change):
    run_verify(["hard 0", ""])
    service.task |= change
    assert run_verify(["hard 0"]) is None
    assert service.billed_counts == {"hard 0": 2}


def test_lost_connection_stops_the_run_and_keeps_the_journal(service, run_verify, capsys):
    service.get_request_error = lambda texts: (None, "") if "hard 50" in texts else None
    assert "is the service running?" in run_verify(TEXTS)
    service.get_request_error = lambda texts: None
    assert run_verify(TEXTS) is None
    assert service.billed_counts == dict.fromkeys(ESCALATED_TEXTS, 1)
    assert "Not counted: any calls for 1 batches" in capsys.readouterr().out


def test_reference_outage_stops_the_run(service, run_verify):
    service.get_item_error = lambda text, attempt_index: "model_unavailable" if text.startswith("hard") else None
    assert "still fails after 2 retries: item failed with model_unavailable" in run_verify(TEXTS)
    assert len(service.attempt_counts) < len(TEXTS)
    service.get_item_error = lambda text, attempt_index: None
    assert run_verify(TEXTS) is None


def test_rows_that_always_fail_do_not_stop_every_run(service, run_verify, tmp_path):
    service.get_item_error = lambda text, attempt_index: "model_error" if text.startswith("hard") else None
    assert "still fails" in run_verify(["easy", *ESCALATED_TEXTS[:10]])
    assert "10 rows have an error" in run_verify(None)
    assert read_column(tmp_path / "out.csv", "decision") == ["EASY"] + [None] * 10


def test_slow_batch_does_not_delay_later_rows(service, run_verify, tmp_path):
    last_row_sent = threading.Event()
    wait_results = []

    def block_first_batch(texts):
        if TEXTS[0] in texts:
            wait_results.append(last_row_sent.wait(20))
        if TEXTS[-1] in texts:
            last_row_sent.set()

    service.get_request_error = block_first_batch
    assert run_verify(TEXTS) is None
    assert wait_results == [True]
    assert read_column(tmp_path / "out.csv", "decision") == DECISIONS


def test_interrupt_commits_the_batches_in_flight(service, run_verify):
    def interrupt_during_request(texts):
        if "hard 20" in texts:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)

    service.get_request_error = interrupt_during_request
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        assert run_verify(TEXTS) == 130
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    service.get_request_error = lambda texts: None
    assert run_verify(TEXTS) is None
    assert service.billed_counts == dict.fromkeys(ESCALATED_TEXTS, 1)


@pytest.mark.parametrize(
    ("alpha", "expected_texts"),
    [(None, ["easy 1", "long", "hard 2"]), (0.1, ["hard é", "easy 0", "easy 1", "long", "hard 2"])],
)
def test_partial_file_of_the_previous_release_resumes(service, run_verify, tmp_path, alpha, expected_texts):
    texts = ["hard é", "easy 0", "easy 1", "long", "hard 2"]
    entries = [
        hash_json([{"model": "verifier", "task": "topic", "alpha": alpha}, [{"fields": {"text": t}} for t in texts]]),
        {"decision": "HARD É", "escalate": True, "certificate_id": "older"},
        {"decision": "EASY 0", "escalate": False, "certificate_id": "first"},
        {"decision": "outdated", "escalate": False, "certificate_id": "older"},
        {"error": "too long"},
    ]
    (tmp_path / "out.csv.partial").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries) + '{"deci')
    assert run_verify(texts) is None
    assert list(service.attempt_counts) == expected_texts
    assert read_column(tmp_path / "out.csv", "decision") == [text.upper() for text in texts]
    assert (tmp_path / "out.csv.partial").exists() == (alpha is not None)


@pytest.mark.parametrize(
    ("content", "expected"),
    [('id,text\n1,hard\n2,"open\n', "line 3: a quotation mark"), ("id,text\n1,\n2,\n", "line 2: text is missing")],
)
def test_unusable_file_fails_before_any_row_is_sent(service, run_verify, tmp_path, content, expected):
    (tmp_path / "in.csv").write_text(content)
    assert expected in run_verify(None)
    assert not service.attempt_counts


def test_concurrent_run_with_the_same_output_is_refused(run_verify, tmp_path):
    journal = Journal(tmp_path / "out.csv.journal", None)
    assert "another `appellate verify`" in run_verify(TEXTS)
    journal.close()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
def test_rows_are_not_held_in_memory(run_verify, tmp_path, suffix):
    row_count = 250
    row = {"text": "easy", "note": "x" * 20_000}
    write_rows(tmp_path / f"in{suffix}", [row] * row_count)
    tracemalloc.start()
    try:
        assert run_verify(None, suffix=suffix) is None
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < row_count * len(row["note"]) / 2
