"""`calibrate --learn` through a real service with two routers, against a mock endpoint with injected faults."""

import csv
import json
import random
import shutil
import time
from collections import Counter

import pytest

from deployments.cascade.audit.snapshot import MAX_SNAPSHOT_AGE_S
from deployments.cli.main import main
from tests.support import model_sets
from tests.support.cluster import Cluster, wait_until
from tests.support.endpoint import Endpoint
from tests.support.provider_behaviors import DECISION
from tests.support.topics import KEYWORDS_BY_LABEL, TEMPLATE, get_topic, make_story

TASK_ARGS = ["--template", TEMPLATE, "--labels", ",".join(KEYWORDS_BY_LABEL)]


@pytest.fixture(scope="module")
def endpoint():
    with Endpoint(get_topic) as mock_endpoint:
        yield mock_endpoint


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, endpoint):
    reference = {"endpoint": endpoint.url, "model": "big", "api_key_env": "BIG_KEY"}
    verifier = {"kind": "verifier", "reference": reference, "decision_log": True, "audit": {"rate": 0.5}}
    models = {"embedder": {"kind": "embedder", "model": model_sets.EMBEDDER}, "verifier": verifier}
    models["mood"] = {"kind": "classifier", "model": model_sets.CLASSIFIER}
    config = {"models": models, "routers": 2}
    with Cluster(tmp_path_factory.mktemp("learning"), config, env={"BIG_KEY": "k3y"}) as cluster:
        yield cluster.wait_until_ready()


@pytest.fixture
def run_cli(cluster, endpoint, capsys):
    """Reset the endpoint, and return a function that runs the CLI in this process and returns its stdout."""
    endpoint.answer = get_topic
    endpoint.fault = lambda _: None
    endpoint.select_behavior = lambda prompt, attempt_index: None
    endpoint.field_behaviors = []
    endpoint.answered.clear()

    def run_command(*arguments):
        main([*map(str, arguments), "--url", cluster.url])
        return capsys.readouterr().out

    return run_command


def write_csv(path, seeds, answer=get_topic):
    """Write a spreadsheet-style CSV file (a title row, semicolons, upper-case labels), and return `path`."""
    with path.open("w", newline="") as file:
        rows = [[make_story(seed), answer(make_story(seed)).upper()] for seed in seeds]
        csv.writer(file, delimiter=";").writerows([["Stories"], ["STORY TEXT", "Paid"], *rows])
    return path


def test_learned_task_lifecycle(cluster, endpoint, run_cli, tmp_path):
    output_directory = tmp_path / "out"
    rows = write_csv(tmp_path / "rows.csv", range(1500))
    command = ["calibrate", "--learn", "--task", "topic", *TASK_ARGS, rows, "--out", output_directory]
    assert "fewer calls" in run_cli(*command, "--dry-run")
    assert len(endpoint.answered) == 300
    assert not (output_directory / "certa_thresholds.json").exists()
    initial_call_count = endpoint.call_count

    def select_fault(call_number):
        if call_number == initial_call_count + 50:
            return 429, {"retry-after": 1}
        if call_number > initial_call_count + 400:
            return 401, {}
        return None

    endpoint.fault = select_fault
    with pytest.raises(SystemExit, match=r"HTTP 401.*run the command again"):
        run_cli(*command)
    endpoint.fault = lambda call_number: (500, {}) if call_number % 97 == 0 else None
    stdout = run_cli(*command, "--gold", "paid")
    assert "× fewer calls to the endpoint" in stdout.splitlines()[0]
    assert "the reference gives 100.0%" in stdout
    assert Counter(endpoint.billed_counts.values()) == {1: 1400, 3: 100}  # each rerun samples 100 cached rows

    corrupt_directory = shutil.copytree(output_directory, tmp_path / "broken")
    (corrupt_directory / "stand_ins.safetensors").write_bytes(b"damaged")
    with pytest.raises(SystemExit, match="weights are damaged"):
        run_cli("load", corrupt_directory)
    assert "in force" in run_cli("load", output_directory)
    run_cli(
        "verify", "--task", "topic", write_csv(tmp_path / "new.csv", range(2000, 2400)), "--out", tmp_path / "d.jsonl"
    )
    output_rows = [json.loads(line) for line in (tmp_path / "d.jsonl").read_text().splitlines()]
    served_rows = [row for row in output_rows if row["served_by"] == "learned"]
    assert len(served_rows) > 320
    assert sum(row["decision"].upper() != row["Paid"] for row in served_rows) < 0.08 * len(served_rows)

    health_texts = [text for text in map(make_story, range(3000, 3400)) if "fever" in text]
    item = {"task": "topic", "fields": {"Story text": health_texts[0]}}
    assert {cluster.post("/v1/verify", item)["served_by"] for _ in range(20)} == {"learned"}  # on either router
    assert cluster.call_handle(f"handle.verify.remote(**{item}).result()['decision']") == ["Health"]
    wait_until(lambda: cluster.read_metric("appellate_served_total", task="topic", stand_in="words"), 30, "the metric")
    stored_bytes = b"".join(
        path.read_bytes() for path in [*output_directory.iterdir(), *(cluster.directory / "state").iterdir()]
    )
    assert b"private" not in stored_bytes
    assert b"k3y" not in stored_bytes
    assert b'"stand_in": "words"' in stored_bytes

    endpoint.answer = lambda _: "Travel"  # the answers change, but the reported model does not
    endpoint.fault = lambda _: None
    items = [{"fields": {"Story text": make_story(seed)}} for seed in range(4000, 4300)]
    cluster.post("/v1/verify", {"task": "topic", "items": items})

    def get_task_status():
        tasks = cluster.http.get("/v1/certificates").json()["tasks"]
        return next(task["status"] for task in tasks if task["task"] == "topic")

    wait_until(lambda: get_task_status() == "drift", 30, "the alarm")
    time.sleep(MAX_SNAPSHOT_AGE_S)  # until the alarm has reached both routers
    assert [cluster.post("/v1/verify", item)[key] for key in ("reason", "decision")] == ["drift", "Travel"]


def test_precomputed_answers_are_validated(run_cli, endpoint, tmp_path):
    command = ["calibrate", "--learn", "--task", "precomputed", *TASK_ARGS, "--answers", "Paid", "--out", tmp_path]
    assert "fewer calls" in run_cli(*command, write_csv(tmp_path / "rows.csv", range(900)))
    assert len(endpoint.answered) == 100
    mismatched_rows = write_csv(
        tmp_path / "others.csv", range(900), lambda text: "Health" if "hotel" in text else get_topic(text)
    )
    with pytest.raises(SystemExit, match="not this reference's"):
        run_cli(*command, mismatched_rows)
    with pytest.raises(SystemExit, match="line 3: Paid is 'SPORT'"):
        run_cli(*command, write_csv(tmp_path / "stray.csv", range(900), lambda _: "sport"))


@pytest.mark.parametrize(
    ("row_count", "answer", "message", "max_call_count"),
    [
        (299, get_topic, "at least 300 rows", 0),
        (900, lambda _: "Travel", "answered only Travel", 300),
        (900, lambda _: "I think Travel", "gave no label on 8 of 8 rows", 8),
    ],
)
def test_bad_input_fails_early(run_cli, endpoint, tmp_path, row_count, answer, message, max_call_count):
    endpoint.answer = answer
    with pytest.raises(SystemExit, match=message):
        run_cli(
            "calibrate",
            "--learn",
            "--task",
            "t",
            *TASK_ARGS,
            write_csv(tmp_path / "a.csv", range(row_count)),
            "--out",
            tmp_path,
        )
    assert len(endpoint.answered) <= max_call_count


def test_unlearnable_task_gets_no_certificate(run_cli, endpoint, tmp_path):
    endpoint.answer = lambda prompt: random.Random(prompt).choice(["yes", "no"])
    rows = write_csv(tmp_path / "rows.csv", range(400))
    stdout = run_cli("calibrate", "--learn", "--task", "t", "--template", TEMPLATE, rows, "--out", tmp_path)
    assert stdout.startswith("This saves nothing")
    assert "A learned stand-in does not pay" in stdout
    assert "This saves nothing" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "certa_thresholds.json").exists()


def test_info_and_health_of_verifier_without_local_model(cluster):
    assert cluster.http.get("/models/verifier/info").status_code == 400
    assert cluster.http.get("/models/verifier/health").status_code == cluster.http.get("/v1/models").status_code == 200


def test_classifier_with_matching_labels_becomes_stage(cluster, run_cli, endpoint, tmp_path):
    """A bag-of-words stand-in cannot learn negation."""
    endpoint.answer = lambda prompt: "positive" if (" not " in prompt) == ("bad" in prompt) else "negative"
    titles = [
        " ".join(random.Random(index).choices(KEYWORDS_BY_LABEL["Travel"] + KEYWORDS_BY_LABEL["Health"], k=4))
        for index in range(500)
    ]
    reviews = [
        f"Film {titles[index]} was {'not ' * (index % 2)}{['good', 'bad'][index // 2 % 2]}." for index in range(500)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["review", *reviews]))
    task_args = ["--task", "mood", "--template", "{review}", "--labels", "positive,negative"]
    measure_body = {"task": "m", "items": [], "definition": {"labels": ["positive", "negative"]}}
    assert cluster.post("/v1/measure", measure_body)["feature_models"] == ["embedder", "mood"]
    run_cli("calibrate", "--learn", *task_args, "--features", "mood", tmp_path / "rows.csv", "--out", tmp_path)
    run_cli("load", tmp_path)
    verdict = cluster.post(
        "/v1/verify", {"task": "mood", "fields": {"review": "Film river dose city nurse was not good."}}
    )
    assert (verdict["decision"], verdict["served_by"], verdict["stand_in"]) == ("negative", "learned", "mood")


def test_provider_failures_are_handled_and_counted(endpoint, run_cli, tmp_path, capsys):
    endpoint.mix_behaviors(seed=1, transient_rate=0.05, permanent_rate=0.04)
    rows = write_csv(tmp_path / "rows.csv", range(10_000, 10_600))
    with rows.open("a") as file:
        file.write(" ;HEALTH\n")
    command = ["calibrate", "--learn", "--task", "mixed", *TASK_ARGS, rows, "--alpha", 0.2, "--out", tmp_path]

    def run_and_count_calls(*arguments):
        initial_count = endpoint.call_count
        return run_cli(*arguments), endpoint.call_count - initial_count

    stdout, call_count = run_and_count_calls(*command)
    prompts = {call["messages"][-1]["content"] for call in endpoint.calls[-call_count:]}
    failed_prompts = {prompt for prompt in prompts if endpoint.get_expected_outcome(prompt) != DECISION}
    assert len(prompts) == 600 < call_count
    assert f"made {call_count:,} reference calls" in stdout
    assert f"gave no label on {len(failed_prompts)} rows" in stdout
    assert "Skipped 1 rows with a blank or invalid cell: line 603." in stdout
    assert set(endpoint.billed_counts.values()) == {1}

    assert "in force" in run_cli("load", tmp_path)
    initial_count = endpoint.call_count
    new_rows = write_csv(tmp_path / "new.csv", range(20_000, 20_150))
    with new_rows.open("a") as file:  # rows longer than any training row always escalate, so some of them fail
        file.writelines(f"{make_story(seed)} {make_story(seed + 1000)};HEALTH\n" for seed in range(30_000, 30_150))
    with pytest.raises(SystemExit) as exit_info:  # some rows have an error
        run_cli("verify", "--task", "mixed", new_rows, "--alpha", 0.2, "--out", tmp_path / "decided.jsonl")
    assert f"Reference calls: {endpoint.call_count - initial_count:,}," in capsys.readouterr().out, exit_info.value
    assert set(endpoint.billed_counts.values()) == {1}
    output_rows = [json.loads(line) for line in (tmp_path / "decided.jsonl").read_text().splitlines()]
    assert len(output_rows) == 300
    assert all(bool(row["decision"]) != bool(row["error"]) for row in output_rows)
    assert {row["served_by"] for row in output_rows} == {"learned", "reference", None}

    stdout, call_count = run_and_count_calls(*command)
    repeated_prompts = {call["messages"][-1]["content"] for call in endpoint.calls[-call_count:]}
    assert f"made {call_count:,} reference calls" in stdout
    assert len(repeated_prompts) == 100
    assert repeated_prompts.isdisjoint(failed_prompts)
