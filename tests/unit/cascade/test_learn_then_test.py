"""The statistics, against simulations whose true risk is known."""

import numpy as np
import pytest
from scipy.stats import beta, binom, norm

from deployments.cascade.calibration.calibrate import Record, calibrate
from deployments.cascade.stats.learn_then_test import certify_threshold, compute_upper_limit, estimate_required_rows
from deployments.cascade.stats.monitor import Monitor

HALF_DELTA = 0.05
MARGINS = -np.log(1 - (np.arange(4000) + 0.5) / 4000) * 1.5  # equally likely margins, exponential in shape


def compute_risks(margins, tail="normal"):
    """3% in all. Normal noise on the logits gives the first shape; the second has a heavier tail."""
    shape = norm.sf(margins / 0.118) if tail == "normal" else np.exp(-margins / 0.1)
    return shape * 0.03 / shape.mean()


SCENARIOS = {
    "a rare class": (60, MARGINS, lambda m, alpha: np.full(len(m), 1.1 * alpha)),
    "an error floor": (2000, MARGINS, lambda m, alpha: 0.9 * alpha + compute_risks(m)),
    "risk that is not monotone": (
        2000,
        MARGINS,
        lambda m, alpha: np.where((m > 2.5) | (m < 0.2), 3 * alpha, 0.2 * alpha),
    ),
    "risk just above alpha": (3000, MARGINS, lambda m, alpha: np.full(len(m), 1.001 * alpha)),
    "tied margins": (1500, np.round(MARGINS * 2) / 2, lambda m, alpha: np.where(m == 0, 4 * alpha, 1.001 * alpha)),
}


def draw_sample(random, rows, margins, risks):
    chosen = random.integers(len(margins), size=rows)
    return margins[chosen], random.random(rows) < risks[chosen]


@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.10])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_violation_rate_is_at_most_delta(scenario, alpha):
    (rows, margins, risk), random, runs = SCENARIOS[scenario], np.random.default_rng(1), 1000
    risks = risk(margins, alpha)
    thresholds = [
        certify_threshold(*draw_sample(random, rows, margins, risks), alpha, HALF_DELTA).threshold for _ in range(runs)
    ]
    violations = sum(threshold is not None and risks[margins >= threshold].mean() > alpha for threshold in thresholds)
    print(f"{scenario}, alpha {alpha}: violated in {violations / runs:.1%}")
    assert violations <= binom.ppf(0.999, runs, HALF_DELTA)


def find_published_threshold(margins, disagrees, alpha):
    """Fifty quantiles, each with a Clopper-Pearson limit at its share of the budget."""
    candidates = np.quantile(margins, np.linspace(0, 1, 50))
    served = margins >= candidates[:, None]
    rows = served.sum(1)
    disagreements = (served & disagrees).sum(1)
    passing = candidates[beta.ppf(1 - HALF_DELTA / 50, disagreements + 1, rows - disagreements) <= alpha]
    return passing.min() if len(passing) else None


@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.10])
@pytest.mark.parametrize("rows", [500, 1000, 5000])
@pytest.mark.parametrize("tail", ["normal", "exponential"])
def test_coverage_matches_published_procedure(tail, rows, alpha):
    random = np.random.default_rng(2)
    coverages = []
    for _ in range(200):
        sample = draw_sample(random, rows, MARGINS, compute_risks(MARGINS, tail))
        thresholds = certify_threshold(*sample, alpha, HALF_DELTA).threshold, find_published_threshold(*sample, alpha)
        coverages.append([0 if threshold is None else (threshold <= MARGINS).mean() for threshold in thresholds])
    coverage, published = np.mean(coverages, axis=0)
    print(f"{tail}, {rows} rows, alpha {alpha}: coverage {coverage:.3f}, published {published:.3f}")
    assert coverage >= published - 0.01
    if (rows, alpha) == (500, 0.01):
        assert coverage >= (0.6 if tail == "normal" else 0.5) and published == 0


@pytest.mark.parametrize(("alpha", "min_row_count"), [(0.01, 332), (0.05, 65), (0.10, 32)])
def test_min_row_count_without_disagreement(alpha, min_row_count):
    def get_threshold(rows):
        return certify_threshold(np.linspace(1, 5, rows), np.zeros(rows, bool), alpha, HALF_DELTA).threshold

    assert (get_threshold(min_row_count - 1), get_threshold(min_row_count)) == (None, 0)


def test_limits_match_the_papers():
    for rows, disagreements, level, percent in [
        (517, 11, 0.001, 4.88),
        (722, 6, 0.001, 2.4808),
        (1250, 26, 0.002, 3.5253),
    ]:
        assert 100 * compute_upper_limit(rows, disagreements, level) == pytest.approx(percent, abs=0.005)


def test_advised_row_count_is_usually_sufficient():
    random = np.random.default_rng(3)
    risks = compute_risks(MARGINS)
    advised = estimate_required_rows(*draw_sample(random, 200, MARGINS, risks), 0.01, HALF_DELTA)
    successes = [
        certify_threshold(*draw_sample(random, advised, MARGINS, risks), 0.01, HALF_DELTA).threshold is not None
        for _ in range(200)
    ]
    assert 332 <= advised < 1500 and np.mean(successes) > 0.6
    assert estimate_required_rows(MARGINS[:200], np.arange(200) % 3 == 0, 0.01, HALF_DELTA) is None


def test_row_order_changes_nothing_and_a_group_counts_once():
    margins, disagrees = draw_sample(np.random.default_rng(4), 900, MARGINS, compute_risks(MARGINS))
    records = [
        Record("", "YES", m, "NO" if d else "YES", str(n // 9))
        for n, (m, d) in enumerate(zip(margins, disagrees, strict=True))
    ]
    assert calibrate(records).certificate == calibrate(records[::-1]).certificate
    grouped = calibrate(records, group_column="patient").certificate.calibration
    assert (grouped.rows, grouped.rows_recorded, grouped.guarantee_over) == (100, 900, "groups")


def count_audits_until_alarm(outcomes, alpha=0.05):
    monitor = Monitor(alpha)
    for outcome in outcomes.tolist():
        monitor.record(outcome)
        if monitor.alarmed:
            return monitor.audits
    return None


def test_monitor_has_few_false_alarms_and_detects_drift():
    random = np.random.default_rng(5)
    false_alarms = np.mean([count_audits_until_alarm(random.random(3000) < 0.05) is not None for _ in range(600)])
    delays = [
        count_audits_until_alarm(random.random(7000) < np.repeat([0.05, 0.2], [5000, 2000])) - 5000 for _ in range(40)
    ]
    print(f"false alarms {false_alarms:.1%}; a jump to 20% is caught in a median of {np.median(delays)} audits")
    assert false_alarms <= 0.025 and 0 < np.median(delays) < 150


@pytest.mark.parametrize("rows", [40, 70, 102, 250, 350, 500, 1500])
def test_coverage_never_falls_as_alpha_rises(rows):
    random = np.random.default_rng(rows)
    for run in range(300):
        if run % 2:  # 8% disagree, all at the lowest margins
            margins = random.permutation(np.linspace(0.05, 4, rows))
            sample = margins, margins <= np.quantile(margins, 0.075)
        else:
            sample = draw_sample(random, rows, MARGINS, compute_risks(MARGINS, "exponential") * random.uniform(0, 3))
        served = [
            certify_threshold(*sample, alpha, HALF_DELTA).served for alpha in (0.005, 0.01, 0.03, 0.05, 0.06, 0.1, 0.2)
        ]
        assert served == sorted(served)
