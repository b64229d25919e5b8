"""Seeded simulations of chains. A policy's true rates are computed on 100,000 additional rows."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import binom

from deployments.cascade.stats.chain import Bounds, Candidate, Scores, certify_chain
from deployments.cascade.stats.pareto import build_pareto_front

ALPHAS = [0.02, 0.05, 0.10]
DELTA = 0.10
STAGE_COSTS = [0.002, 0.06, 0.3]
HAS_GATE = np.array([True, True, False])
POPULATION_SIZE = 100_000
RUN_COUNT = 100


def draw_zipf_scores(random, row_count, label_count, is_inverted=False):
    """Three stages of rising accuracy. Labels follow Zipf's law, and the rarer ones disagree more often."""
    weights = 1 / np.arange(1, label_count + 1)
    labels = random.choice(label_count, row_count, p=weights / weights.sum())
    ease = random.normal(size=row_count) - labels / label_count
    margins = ease + random.normal(size=(3, row_count)) * [[1.0], [0.5], [0.2]]
    risks = 1 / (1 + np.exp(2 * ease + [[2.5], [4], [5]]))
    if is_inverted:  # the first stage disagrees where its margin is largest
        risks[0] = np.where(margins[0] > 2, 0.3, risks[0])
    predicted_labels = (labels + (random.random((3, row_count)) < risks)) % label_count
    is_novel = (random.random((3, row_count)) < 0.02) & HAS_GATE[:, None]
    return Scores(margins, predicted_labels, labels, is_novel, HAS_GATE)


def draw_rare_label_scores(random, row_count, separation=3.2):
    """Label 1 has 2.5% of the rows, and every stage is biased against it."""
    labels = (random.random(row_count) < 0.025).astype(int)
    noise = random.normal(size=row_count) + random.normal(size=(3, row_count)) * [[0.8], [0.3], [0.2]]
    logits = separation * labels + noise - 3
    return Scores(np.abs(logits), (logits > 0).astype(int), labels, np.zeros((3, row_count), bool), HAS_GATE)


def evaluate_candidate(candidate, population, bounds):
    """Return the largest disagreement over bounds and prefixes, the largest bounded miss rate, and the coverage."""
    served_labels = np.full(population.row_count, -1)
    is_flagged = np.zeros(population.row_count, bool)
    max_disagreement = 0
    for stage, thresholds in candidate.stages.items():
        labels = population.predicted_labels[stage]
        is_blocked = population.is_novel[stage] if HAS_GATE[stage] else is_flagged
        is_served = (served_labels < 0) & ~is_blocked & (population.margins[stage] >= thresholds[labels])
        served_labels = np.where(is_served, labels, served_labels)
        is_flagged = is_flagged | population.is_novel[stage]
        rows = np.flatnonzero(served_labels >= 0)
        groups = np.zeros(len(rows), int) if bounds.pooled else served_labels[rows]
        disagreement_counts = np.bincount(groups, served_labels[rows] != population.reference_labels[rows])
        max_disagreement = (disagreement_counts / np.maximum(np.bincount(groups), 1)).max(initial=max_disagreement)
    is_missed = (served_labels >= 0) & (served_labels != population.reference_labels)
    miss_rates = [is_missed[population.reference_labels == label].mean() for label in bounds.max_miss_rates]
    return max_disagreement, max(miss_rates, default=0), (served_labels >= 0).mean()


def simulate_certification(draw_tuning, draw_test, population, bounds):
    """Return (runs, alphas, 3): the results of `evaluate_candidate`, which are 0 where nothing is certified."""
    results = np.zeros((RUN_COUNT, len(ALPHAS), 3))
    for run in range(RUN_COUNT):
        test = draw_test()
        if run % 20 == 0:  # the bounds must hold for any tuning rows
            front = build_pareto_front(draw_tuning(), bounds, STAGE_COSTS, 0.02, test.row_count)
            evaluations = {}
        certified = certify_chain(front, test, bounds, ALPHAS, DELTA)
        assert list(certified) == ALPHAS[len(ALPHAS) - len(certified) :]
        assert all(looser.cost <= stricter.cost for stricter, looser in pairwise(certified.values()))
        for alpha, candidate in certified.items():
            if id(candidate) not in evaluations:
                evaluations[id(candidate)] = evaluate_candidate(candidate, population, bounds)
            results[run, ALPHAS.index(alpha)] = evaluations[id(candidate)]
    return results


@pytest.mark.parametrize(
    ("label_count", "pooled", "is_inverted", "min_coverage"),
    [(40, True, False, 0.6), (40, True, True, 0.5), (2, False, False, 0.5), (12, False, False, 0.1)],
)
def test_disagreement_violation_rate_is_at_most_delta(label_count, pooled, is_inverted, min_coverage):
    random = np.random.default_rng(label_count)
    results = simulate_certification(
        lambda: draw_zipf_scores(random, 2000, label_count, is_inverted),
        lambda: draw_zipf_scores(random, 1000, label_count, is_inverted),
        draw_zipf_scores(random, POPULATION_SIZE, label_count, is_inverted),
        Bounds(label_count, pooled),
    )
    violation_counts = (results[..., 0] > ALPHAS).sum(0)
    print(f"{label_count} labels, pooled {pooled}: violations {violation_counts}; coverage {results[..., 2].mean(0)}")
    assert violation_counts.max() <= binom.ppf(0.999, RUN_COUNT, DELTA)
    assert results[:, 1, 2].mean() > min_coverage


@pytest.mark.parametrize("tuning_separation", [3.2, 5], ids=["representative tuning rows", "optimistic tuning rows"])
def test_miss_rate_violation_rate_is_at_most_delta(tuning_separation):
    random = np.random.default_rng(1)
    results = simulate_certification(
        lambda: draw_rare_label_scores(random, 4000, tuning_separation),
        lambda: draw_rare_label_scores(random, 2000),
        draw_rare_label_scores(random, POPULATION_SIZE),
        Bounds(2, pooled=False, max_miss_rates={0: 0.1, 1: 0.1}),
    )
    violation_counts = ((results[..., 0] > ALPHAS) | (results[..., 1] > 0.1)).sum(0)
    print(f"rare label: violations {violation_counts}; coverage {results[..., 2].mean(0)}")
    assert violation_counts.max() <= binom.ppf(0.999, RUN_COUNT, DELTA)
    assert results[:, 1, 2].mean() > 0.7


def test_disagreement_bound_alone_loses_rare_label():
    random = np.random.default_rng(1)
    bounds = Bounds(2, pooled=False)
    front = build_pareto_front(draw_rare_label_scores(random, 4000), bounds, STAGE_COSTS, 0.02, 2000)
    candidate = certify_chain(front, draw_rare_label_scores(random, 2000), bounds, [0.05], DELTA)[0.05]
    population = draw_rare_label_scores(random, POPULATION_SIZE)
    assert evaluate_candidate(candidate, population, replace(bounds, max_miss_rates={1: 0.1}))[1] > 0.3


def test_critical_label_raises_only_thresholds_of_confused_labels():
    tuning = draw_zipf_scores(np.random.default_rng(0), 8000, 5)  # label 3 is confused only with label 4
    bounds = Bounds(5, pooled=True, max_miss_rates={3: 0.03})
    [thresholds] = build_pareto_front(tuning, bounds, STAGE_COSTS[:1], 0.02, 4000)[-1].stages.values()
    assert thresholds[4] > thresholds[0]
    assert len(set(thresholds[:4])) == 1


def test_flagged_rows_skip_stage_without_gate():
    labels = np.zeros(200, int)
    is_flagged = np.arange(200) >= 100
    predicted_labels = np.stack([labels, is_flagged.astype(int)])  # the second stage is wrong on every flagged row
    is_novel = np.stack([is_flagged, np.zeros(200, bool)])
    front = [Candidate({0: np.zeros(2), 1: np.zeros(2)}, cost=0.5, expected_alpha=0, coverage=0.5)]
    for second_has_gate, expected_alphas in [(False, [0.05]), (True, [])]:
        test = Scores(np.ones((2, 200)), predicted_labels, labels, is_novel, np.array([True, second_has_gate]))
        assert list(certify_chain(front, test, Bounds(2, pooled=True), [0.05], DELTA)) == expected_alphas


def test_stage_without_saving_is_omitted():
    random = np.random.default_rng(0)
    bounds = Bounds(4, pooled=True)
    tuning, test = (draw_zipf_scores(random, 3000, 4) for _ in range(2))
    for scores in (tuning, test):
        scores.predicted_labels[0] = (scores.reference_labels + (random.random(3000) < 0.4)) % 4
    front = build_pareto_front(tuning, bounds, [0.002, 0.06, 1.2], 0.02, 3000)
    assert list(certify_chain(front, test, bounds, [0.05], DELTA)[0.05].stages) == [1]
    assert not build_pareto_front(tuning, bounds, [0.002, 0.95, 1.2], 0.02, 3000)
