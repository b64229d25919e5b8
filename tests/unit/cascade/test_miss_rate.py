"""Miss-rate bounds for a single stand-in's records, and how the summary states them."""

import json

import numpy as np
import pytest
from scipy.stats import binom, norm

from deployments.cascade.calibration.calibrate import Record, calibrate
from deployments.cascade.stats.miss_rate import MissRateOptions
from deployments.cli.calibrate import summary
from deployments.common.errors import SetupError
from deployments.schemas.verification.certificate import CERTIFICATE_FILE, read_certificate

YES_MEAN = 0.2  # of the stand-in's YES logit, which has a standard deviation of 1
NO_MEAN = -3


def draw_records(random, row_count, yes_share=0.025):
    is_yes = random.random(row_count) < yes_share
    logits = np.where(is_yes, YES_MEAN, NO_MEAN) + random.normal(size=row_count)
    return [
        Record("", "YES" if logit > 0 else "NO", abs(logit), "YES" if yes else "NO")
        for logit, yes in zip(logits.tolist(), is_yes, strict=True)
    ]


def compute_true_miss_rate(certificate):
    threshold = certificate.levels[0.05].tau_no
    return 0 if threshold is None else norm.cdf(-threshold - YES_MEAN)


def test_rare_label_violation_rate_is_at_most_delta():
    random = np.random.default_rng(0)
    certificates = [calibrate(draw_records(random, 1200, 0.04), (0.05,)).certificate for _ in range(120)]
    violation_count = sum(compute_true_miss_rate(certificate) > 0.1 for certificate in certificates)
    coverage = np.mean([certificate.policies[0.05].coverage["NO"] for certificate in certificates])
    print(f"violated in {violation_count} of {len(certificates)} runs; coverage {coverage:.0%}")
    assert violation_count <= binom.ppf(0.999, len(certificates), 0.05)
    assert coverage > 0.7


def test_bound_keeps_published_layout_and_is_stated(tmp_path, capsys):
    result = calibrate(draw_records(np.random.default_rng(0), 3000))
    summary.write_results(result, None, tmp_path)
    content = json.loads((tmp_path / CERTIFICATE_FILE).read_text())
    assert content["format_version"] == 1
    assert content["alpha"]["0.05"]["class_conditional"]["tau_no"] > 0
    certificate = read_certificate(tmp_path / CERTIFICATE_FILE)
    assert certificate.id == result.certificate.id
    assert certificate.policies[0.05].max_miss_rates == {"YES": 0.1, "NO": 0.1}
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "at most 5% differ, at most 10% of each label missed" in text
        assert "Missed most, that is, served as another label: YES" in text


def test_max_miss_rate_of_one_disables_bound():
    records = draw_records(np.random.default_rng(0), 3000)
    certificate = calibrate(records, miss_rate_options=MissRateOptions(1)).certificate
    assert "max_miss_rates" not in certificate.model_dump_json(exclude_unset=True)
    assert compute_true_miss_rate(certificate) > 0.4


@pytest.mark.parametrize(("yes_count", "is_certified"), [(28, False), (29, True)])
def test_too_few_rows_certify_nothing(tmp_path, capsys, yes_count, is_certified):
    result = calibrate([Record("", "YES", 2.0, "YES")] * yes_count + [Record("", "NO", 2.0, "NO")] * 1000)
    summary.write_results(result, None, tmp_path)
    assert (result.certificate.levels[0.05].tau_no is not None) == is_certified
    expected = "YES needs at least 29 test rows with that label, and there are 28. Calibrate on about 2,200 rows"
    assert (expected in capsys.readouterr().out) != is_certified


def test_default_bounds_for_many_labels():
    counts = {"a": 500, "b": 31, "c": 12}
    assert MissRateOptions().select_bounds(counts) == {"a": 1 / 3, "b": 1 / 3}
    assert MissRateOptions(0.2).select_bounds(counts) == {"a": 0.2}
    assert MissRateOptions(None, ("C",)).select_bounds(counts) == {"a": 1 / 3, "b": 1 / 3, "c": 0.1}
    assert MissRateOptions(None, ("c",)).find_shortfalls(counts) == [("c", 12, 29)]
    assert MissRateOptions(1, ("c",)).select_bounds(counts) == {}
    with pytest.raises(SetupError, match="'d' is not one of"):
        MissRateOptions(None, ("d",)).select_bounds(counts)


def test_pooled_bound_does_not_lose_rare_label():
    records = [Record("", label, 4.0, label) for label in "ab" * 1000] + [Record("", "a", 1.0, "c")] * 40
    [stage] = calibrate(records, labels=list("abc")).certificate.policies[0.05].stages
    assert 1 < stage.thresholds["a"] <= 4


def test_unused_label_escalates_and_refused_row_disagrees():
    records = [Record("", label, 4.0, label) for label in "ab" * 500]
    records += [Record("", "unused", 9.0, "a")] * 20 + [Record("", "a", 1.0, "")] * 200
    [stage] = calibrate(records, labels=["a", "b", "unused"]).certificate.policies[0.05].stages
    assert set(stage.thresholds) == {"a", "b"}
    assert stage.thresholds["a"] > 1
