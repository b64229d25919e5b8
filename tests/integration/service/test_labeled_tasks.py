"""Tasks from the command line, with a local reference and the quantized stand-in."""

import json
import random
from unittest.mock import AsyncMock

import pytest

from deployments.cascade.reference.endpoint import EndpointReference
from deployments.cascade.tasks import TaskRegistry
from deployments.common.context import start_request
from deployments.common.errors import ContextLengthError
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.messages import Prompt
from deployments.schemas.verification.task import TaskDefinition

LABELS = ["positive", "negative"]
NOUNS = ["doctor", "teacher", "river", "train", "farmer", "pilot", "museum", "bridge", "lawyer", "school"]
NOUNS += ["market", "painter", "hotel", "soldier", "factory", "singer", "library", "taxi", "baker", "student"]
CITIES = ["Paris", "London", "Berlin", "Madrid", "Tokyo", "Cairo", "Sydney", "Chicago", "Moscow", "Vienna"]
CITIES += ["Dublin", "Boston", "Athens", "Munich", "Geneva", "Toronto", "Warsaw", "Prague"]
ADJECTIVES = ["great", "wonderful", "superb", "lovely", "awful", "terrible", "horrible", "dreadful"]


@pytest.mark.parametrize(
    ("name", "task_args", "learn_args", "served_by", "format_version"),
    [
        (
            "labelled",
            ["--template", "{The review} Is this review positive or negative?", "--labels", ",".join(LABELS)],
            [],
            "quantized",
            2,
        ),
        (
            "learned",
            ["--template", "{The review} Is this review positive or negative?", "--labels", ",".join(LABELS)],
            ["--learn"],
            "learned",
            3,
        ),
        ("plain", ["--template", "{The review} Is this a good review?"], [], "quantized", 1),
    ],
)
def test_task_is_calibrated_and_loaded_without_restart(
    service, tmp_path, name, task_args, learn_args, served_by, format_version
):
    subjects = [f"The film about the {noun} in {city}" for noun in NOUNS for city in CITIES]  # no near-duplicates
    reviews = [f"{subject} was {random.Random(subject).choice(ADJECTIVES)}." for subject in subjects]
    (tmp_path / "rows.csv").write_text("\n".join(["The review", *reviews]))
    item = {"task": name, "fields": {"The review": f"{subjects[7]} was awful."}, "alpha": 0.1}
    assert service.http.post("/v1/verify", json=item).status_code == 404
    service.run_command("calibrate", *learn_args, "--task", name, *task_args, tmp_path / "rows.csv", "--out", tmp_path)
    assert json.loads((tmp_path / "certa_thresholds.json").read_text())["format_version"] == format_version
    assert "in force" in service.run_command("load", tmp_path).stdout
    served, escalated = (service.post("/v1/verify", item | {"alpha": alpha}) for alpha in (0.1, 0.0001))
    assert (served["served_by"], escalated["served_by"]) == (served_by, "reference")
    assert served["decision"] == escalated["decision"] == ("negative" if format_version > 1 else "NO")


def test_configured_task_cannot_be_redefined(service, tmp_path):
    (tmp_path / "rows.csv").write_text("a\nb\n")
    args = ["calibrate", "--task", "passage-question", "--template", "{a}", tmp_path / "rows.csv", "--out", tmp_path]
    assert "the config already defines" in service.run_command(*args, check=False).stderr


async def test_endpoint_scorer_works_with_real_chat_server(service, monkeypatch):
    monkeypatch.setenv("KEY", service.key)
    config = VerifierConfig(reference={"endpoint": service.url, "model": "generator", "api_key_env": "KEY"})
    tasks = TaskRegistry(config, {})
    tasks.define_task("t", TaskDefinition(template="{a}", labels=LABELS))
    statuses = []
    reference = EndpointReference(config.reference, config, lambda status, _: statuses.append(status), AsyncMock())
    start_request(100)
    [prediction] = await reference.predict([Prompt(task="t", fields={"a": "How was the film?"})], tasks)
    assert prediction.decision in LABELS
    assert statuses == [200]
    [prediction] = await reference.predict([Prompt(task="t", fields={"a": "word " * 20_000})], tasks)
    assert isinstance(prediction.error, ContextLengthError)
