"""Duplicate rows: their detection, and the validity of certificates made from files that have them."""

import random
import string
from dataclasses import replace

import numpy as np
import pytest

from deployments.cascade.calibration.calibrate import Record
from deployments.cascade.calibration.pipeline.duplicates import find_duplicate_clusters
from deployments.cascade.calibration.pipeline.inputs import CalibrationOptions
from deployments.cascade.calibration.pipeline.recording import RecordSet, certify_records, record_outputs
from deployments.cascade.calibration.pipeline.sampling import sample_rows
from deployments.cascade.calibration.run import DELTA, Sample
from deployments.cascade.stats.miss_rate import MissRateOptions
from deployments.cli.main import main
from deployments.common.errors import SetupError
from deployments.schemas.verification.certificate import read_certificate
from deployments.schemas.verification.messages import LabelPrediction
from tests.support.cascade.measurer import FakeMeasurer, create_pipeline, create_rows
from tests.support.topics import KEYWORDS_BY_LABEL, get_topic, make_story

TEXT = "My replacement card has still not arrived, and I ordered it weeks ago"
BOILERPLATE = " ".join(make_story(seed) for seed in range(-20, 0))


def create_text(generator, word_count=8):
    return " ".join("".join(generator.choices(string.ascii_lowercase, k=6)) for _ in range(word_count))


def count_clusters(texts):
    return len(set(find_duplicate_clusters([[text] for text in texts])))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TEXT, f"  {TEXT.upper()}!!\n"),
        ("Don't top-up", "dont topup"),
        ("Order 17 is late", "Order #48,213 is late"),
        (f"{TEXT} 550e8400-e29b-41d4-abcd-446655440000", f"{TEXT} 123e4567-e89b-12d3-a456-426614174000"),
        (TEXT, f"[ticket 7] {TEXT}"),
        (f"{TEXT} qzkwpxrt", f"{TEXT} mvbnhjdf"),
        (TEXT.replace("card", "crad"), TEXT.replace("weeks", "weks")),
        (TEXT, f"Hello, {TEXT}. Thanks"),
        ("我的订单12345到现在还没有送到", "我的订单 67890 到现在还没有送到。"),
    ],
)
def test_duplicates_share_a_cluster(first, second):
    assert count_clusters([first, second, *map(make_story, range(50))]) == 51


@pytest.mark.parametrize(
    "texts",
    [
        ["I love it", "I hate it", "cat", "car", "👍", "👎", "?", "!", "我喜欢", "我讨厌"],
        [f"{120 + index}/{80 + index} mmHg" for index in range(30)],
        [f"{BOILERPLATE} {make_story(seed)} {BOILERPLATE}" for seed in range(60)],
        [f"{BOILERPLATE} {create_text(random.Random(seed), 1)}" for seed in range(60)],
    ],
    ids=["short", "numeric", "boilerplate", "boilerplate and one word"],
)
def test_distinct_texts_are_not_merged(texts):
    assert count_clusters(texts) == len(texts)


def test_fields_are_compared_separately():
    assert len(set(find_duplicate_clusters([[BOILERPLATE, drug] for drug in ("aspirin", "codeine", "Aspirin")]))) == 2


def test_file_without_duplicates_keeps_the_released_order():
    rows = create_rows(map(make_story, range(400)))
    hashes = sorted(row.prompt_hash for row in rows)
    expected = Sample.from_rows(hashes, hashes, [], None)
    sample = sample_rows(rows, None)
    assert [row.prompt_hash for row in sample.rows] == [hashes[index] for index in expected.order]
    assert sample.metadata == expected.metadata


def test_sample_is_independent_of_file_order():
    texts = [f"{make_story(seed)} ref {copy}" for seed in range(100) for copy in range(3)]
    forward, backward = sample_rows(create_rows(texts), None), sample_rows(create_rows(texts[::-1]), None)
    assert [row.prompt for row in forward.rows] == [row.prompt for row in backward.rows]


def test_text_shared_by_all_groups_does_not_merge_them():
    texts = [text for seed in range(100) for text in (make_story(seed), make_story(seed + 100), "N/A")]
    rows = [replace(row, group=str((row.line - 1) // 3)) for row in create_rows(texts)]
    sample = sample_rows(rows, "patient")
    assert len(sample.rows) == len({row.group for row in sample.rows}) == len({row.prompt.text for row in sample.rows})
    assert (len(sample.rows), len(sample.duplicate_lines)) == (100, 99)


def test_copies_do_not_count_toward_the_minimum_row_count(tmp_path):
    rows = create_rows([make_story(seed) for seed in range(200)] * 5)
    with pytest.raises(SetupError, match="got 200, not counting 800 rows"):
        create_pipeline(FakeMeasurer(get_topic, list(KEYWORDS_BY_LABEL)), rows, tmp_path)


def test_memorized_copies_are_not_certified_or_paid_for(tmp_path):
    """The labels are random, so a head can agree only on the copies of its training rows."""
    generator = random.Random(0)
    labels = {create_text(generator): generator.choice(["YES", "NO"]) for _ in range(330)}
    rows = create_rows(f"{text} #{generator.randrange(10**6)}" for text in labels for _ in range(5))
    measurer = FakeMeasurer(lambda text: labels[text.partition(" #")[0]])
    estimate = create_pipeline(measurer, rows, tmp_path / "dry").estimate_savings()
    assert (estimate.candidate, estimate.row_count) == (None, 330)
    measurer.calls.clear()
    result, _ = create_pipeline(measurer, rows, tmp_path).certify_chain()
    assert not result.certificate.stage_names
    assert (len(measurer.calls), len(result.rows)) == (330, 110)
    assert any(remark.startswith("1,320 rows are duplicates") for remark in result.remarks)


def test_quantized_calibration_measures_one_copy(tmp_path):
    measurer = FakeMeasurer(
        get_topic, list(KEYWORDS_BY_LABEL), stand_in=lambda text: LabelPrediction(get_topic(text), 3)
    )
    rows = create_rows([make_story(seed) for seed in range(50)] * 4)
    recording = record_outputs(measurer.get_context(), rows, measurer, CalibrationOptions(), tmp_path / "answers.jsonl")
    assert len(measurer.calls) == 50
    assert sum(output.duplicate_of is not None for output in recording.outputs) == 150


@pytest.mark.parametrize(("column", "value"), [("prompt_hash", "hash{seed}"), ("text", "{story} ({copy})")])
def test_duplicate_records_count_once(tmp_path, capsys, column, value):
    lines = [
        f"{value.format(seed=seed, story=make_story(seed), copy=copy)},{label},4,{label}"
        for seed, label in enumerate(["YES", "NO"] * 20)
        for copy in range(25)
    ]
    (tmp_path / "records.csv").write_text("\n".join([f"{column},decision,margin,reference_decision", *lines]))
    main(["calibrate", "--records", str(tmp_path / "records.csv"), "--out", str(tmp_path)])
    certificate = read_certificate(tmp_path / "certa_thresholds.json")
    assert certificate.calibration.rows == 40
    assert not any(stage.thresholds for policy in certificate.policies.values() for stage in policy.stages)
    assert "960 rows are duplicates" in capsys.readouterr().out


def draw_records(generator, count, cells, copy_count):
    """`cells` gives the probability of each pair of a stand-in's and the reference's decisions."""
    indices = generator.choice(len(cells), count, p=list(cells.values()))
    pairs = list(cells)
    hashes = [f"{value:x}" for value in generator.integers(2**62, size=count)]
    return [
        Record(prompt_hash, pairs[index][0], 5.0, pairs[index][1])
        for prompt_hash, index in zip(hashes, indices, strict=True)
        for _ in range(copy_count)
    ]


@pytest.mark.parametrize(
    ("cells", "count", "max_miss_rate"),
    [
        ({("NO", "NO"): 0.895, ("NO", "YES"): 0.105}, 60, 1),
        ({("NO", "NO"): 0.7, ("NO", "YES"): 0.0315, ("YES", "YES"): 0.2685}, 120, 0.1),
    ],
    ids=["disagreement", "miss rate"],
)
def test_bounds_hold_with_duplicate_records(cells, count, max_miss_rate):
    """Every margin is equal, and serving NO puts the true rate at 10.5%, so each such certificate breaks its bound."""
    generator = np.random.default_rng(0)
    options = CalibrationOptions(alphas=(0.1,), miss_rate_options=MissRateOptions(max_miss_rate))

    def is_violated(records):
        policy = certify_records(RecordSet(records), options).certificate.policies[0.1]
        return any(stage.thresholds.get("NO", np.inf) <= 5 for stage in policy.stages)

    trials = [draw_records(generator, count, cells, copy_count=8) for _ in range(100)]
    assert np.mean([is_violated(records) for records in trials]) <= DELTA
    unidentified_trials = [[replace(record, prompt_hash="") for record in records] for records in trials]
    assert np.mean([is_violated(records) for records in unidentified_trials]) > DELTA


def test_bounds_hold_for_stand_ins_learned_on_duplicates(tmp_path):
    """A cue word decides the label, except for a random 14% of the texts, which a head can only memorize.

    A certificate that serves anything therefore breaks the bound of 10% on disagreement. One that serves over 5 of 7
    rows also breaks the bound of 10% on a miss rate.
    """
    violations = []
    for seed in range(10):
        generator = random.Random(seed)
        labels = {}
        for _ in range(360):
            is_positive = generator.random() < 0.5
            text = f"{create_text(generator, 4)} {'refund' if is_positive else 'invoice'}"
            labels[text] = "YES" if is_positive != (generator.random() < 0.14) else "NO"
        rows = create_rows(f"{text} #{copy}" for text in labels for copy in range(5))
        measurer = FakeMeasurer(lambda text, labels=labels: labels[text.partition(" #")[0]])
        result, _ = create_pipeline(measurer, rows, tmp_path / str(seed), alphas=(0.1,)).certify_chain()
        violations.append(bool(result.certificate.stage_names))
    assert np.mean(violations) <= DELTA
