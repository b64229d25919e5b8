from pathlib import Path

import pytest

from deployments.beliefs.events import describe_events
from deployments.beliefs.relevance import History, rerank_by_history
from deployments.config.models.generator import GeneratorConfig
from deployments.schemas.beliefs import RankedBelief

NARRATIVE = """\
T 4444444d (tag:v2,branch:main) Bo Li(a) & Ana(c) :: Bump | ~VERSION+1/-1
T 3333333c MERGE 2222222b→1111111a :: Join
T 2222222b Ana(a+c) :: Retry | ~net/client.py+4/-1@{retry} +ui/a.js+1/-0
T 1111111a Ana(a+c) :: Start | +net/pool.py+4/-0
T 0000000e Bo Li(a+c) :: Draw | +ui/b.js+4/-0"""


def test_events_are_described_oldest_first():
    assert describe_events(NARRATIVE).splitlines()[2:] == [
        "2222222b: Ana changed net/client.py and ui/a.js (Retry).",
        "3333333c: a branch was merged (Join).",
        "4444444d: Bo Li changed VERSION (Bump). Ana committed it. It was tagged as release v2.",
    ]
    assert describe_events(f"{NARRATIVE}\nfree text") is None


@pytest.mark.parametrize(
    ("statement", "expected_hash_prefixes"),
    [
        ("Ana owns the net folder.", "21"),
        ("Ana often changes net/client.py.", "2"),
        ("Bo owns the net folder.", ""),
        ("Bo owns ui/.", ""),
        ("Ivo owns the net folder.", ""),
        ("Ana changed api/routes.go", ""),
        ("Releases are tagged after merges.", "43"),
        ("Tests are changed together with the source.", ""),
        ("Commits are small.", None),
    ],
)
def test_statement_terms_select_matching_commits(statement, expected_hash_prefixes):
    events = History(NARRATIVE).find_matching_events(statement)
    hash_prefixes = None if events is None else "".join(event.commit[0] for event in events)
    assert hash_prefixes == expected_hash_prefixes


def test_rerank_orders_beliefs_and_corrects_citations():
    statements = ["Tests come first.", "Commits are small.", "Ana owns the net folder.", "Ana is in charge of net/."]
    evidence = {"commits": ["0000000e", "1111111a"], "files": ["ui/b.js"]}
    beliefs = [
        RankedBelief(statement=statement, evidence=evidence, confidence="low", chunks=1, recurred=True)
        for statement in statements
    ]
    ranked = rerank_by_history(beliefs, NARRATIVE)
    indices_and_counts = [(statements.index(belief.statement), belief.matching_commits) for belief in ranked]
    assert indices_and_counts == [(2, 2), (1, None), (3, 2), (0, 0)]
    assert (ranked[0].evidence.commits, ranked[0].evidence.files) == (["1111111a", "2222222b"], [])
    assert rerank_by_history(beliefs, "free text") == beliefs


@pytest.mark.parametrize(
    ("overrides", "is_guided"),
    [
        ({}, True),
        ({"model": "Dyssonance/seng-beliefs"}, False),
        ({"instruction": "Mine"}, False),
        ({"constrain_beliefs": False}, False),
    ],
)
def test_guided_prompt_is_not_used_for_fine_tuned_checkpoint(overrides, is_guided):
    raw_config = GeneratorConfig.resolve_files(
        {"model": "any/model", "constrain_beliefs": True, **overrides}, Path("/nowhere")
    )
    assert bool(GeneratorConfig(**raw_config).guided) == is_guided
