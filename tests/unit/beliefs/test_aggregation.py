import asyncio

import numpy as np
import pytest
from scipy.stats import binomtest

from deployments.beliefs.aggregation import compute_wilson_interval, count_votes, merge_chunks
from deployments.beliefs.layout import parse_beliefs
from deployments.beliefs.paraphrase import ParaphraseClusterer
from deployments.beliefs.report import build_table_row, render_markdown_table, render_text_table
from deployments.cli.client import Client
from deployments.cli.main import main
from deployments.schemas.beliefs import RankedBelief
from tests.support import model_sets, oracles
from tests.support.beliefs.repository import Repository
from tests.support.beliefs.samples import NARRATIVE, format_belief


async def embed_with_minilm(texts):
    return oracles.compute_mean_vectors(model_sets.EMBEDDER, texts)


async def embed_identically(texts):
    """Return orthogonal vectors for the four baseline sentences, and one shared vector for all statements."""
    return np.array([np.eye(5)[min(index, 4)] for index in range(len(texts))], dtype=np.float32)


@pytest.mark.parametrize(
    ("citations", "expected"),
    [
        ({}, True),
        ({"commit": "`1A2B3C4`", "files": "a, b.md, net/client.py"}, True),
        ({"commit": "none"}, True),
        ({"commit": "deadbeef"}, False),
        ({"commit": "1a2b"}, False),
        ({"files": "client.p"}, False),
        ({"commit": "", "files": "N/A"}, False),
    ],
)
def test_citations_are_checked_against_narrative(citations, expected):
    [belief] = parse_beliefs(format_belief("Fixes are small", **citations), NARRATIVE)
    assert belief.citations_exist == expected


def test_parser_accepts_markdown_and_skips_incomplete_beliefs():
    markdown_belief = (
        format_belief("Fixes are small").replace("Belief:", "1. **Belief:**").replace("Confidence:", "**Confidence**:")
    )
    text = markdown_belief + format_belief("Echo", confidence="high | medium | low") + "Belief: Cut short\nEvidence:"
    assert [belief.statement for belief in parse_beliefs(text, NARRATIVE)] == ["Fixes are small"]


@pytest.mark.hub
async def test_votes_merge_paraphrases_but_not_negations():
    statement = "Bug fixes are accompanied by regression tests"
    passes = [
        format_belief(statement) + format_belief(statement + "."),
        format_belief("Regression tests accompany bug fixes", commit="deadbeef"),
        format_belief("Bug fixes are not accompanied by regression tests", confidence="low"),
        "I cannot say.",
    ]
    [[first, second]] = await count_votes([NARRATIVE], [passes], embed_with_minilm)
    assert (first.statement, first.votes, first.agreement, first.evidence.commits) == (statement, 2, 0.5, ["1a2b3c4d"])
    assert (second.votes, second.confidence) == (1, "low")
    merged = await merge_chunks([[second], [first, second], []], embed_with_minilm)
    assert [(belief.chunks, belief.votes) for belief in merged] == [(2, 1), (1, 2)]


@pytest.mark.parametrize(
    ("other_statement", "expected_group_count"),
    [
        ("Commits by Ana to client.py tend to be small and tested", 1),
        ("Commits by Ana to client.py aren't small and tested", 2),
        ("Commits by Ana to client.py are small and untested", 2),
        ("Commits by Ana to client.py are large and tested", 2),
        ("Commits by Bo to client.py are small and tested", 2),
        ("Commits by Ana to server.py are small and tested", 2),
    ],
)
async def test_conflicting_statements_are_not_merged(other_statement, expected_group_count):
    statements = ["Commits by Ana to client.py are small and tested", other_statement]
    clusterer = await ParaphraseClusterer.from_statements(statements, embed_identically)
    assert len(clusterer.group_statements(statements)) == expected_group_count


def test_wilson_interval_matches_scipy():
    for vote_count, pass_count in [(1, 1), (1, 5), (5, 5), (13, 32)]:
        expected = tuple(binomtest(vote_count, pass_count).proportion_ci(method="wilson"))
        assert compute_wilson_interval(vote_count, pass_count) == pytest.approx(expected, abs=1e-4)


def test_tables_escape_markdown_and_control_characters():
    [belief] = parse_beliefs(format_belief("A | <b>![x](http://h) \x1b[2J", commit="deadbeef"), NARRATIVE)
    rows = [build_table_row(RankedBelief(**dict(belief), chunks=1, recurred=False), 5, 2)]
    assert r"A \| \<b\>\!\[x\](http\://h)" in render_markdown_table(rows)
    assert "\x1b" not in render_text_table(rows)
    assert "NOT IN THE HISTORY" in render_text_table(rows)


@pytest.mark.parametrize(
    ("confidence_text", "expected_levels"),
    [
        ("high (consistent workflow)", ["high"]),
        ("Medium, given the low churn", ["medium"]),
        ("low to medium", []),
        ("follows", []),
    ],
)
def test_confidence_is_parsed_as_whole_word(confidence_text, expected_levels):
    beliefs = parse_beliefs(format_belief("Fixes are small", confidence=confidence_text), NARRATIVE)
    assert [belief.confidence for belief in beliefs] == expected_levels


@pytest.mark.parametrize(("repeat_count", "expected_finding"), [(1, "No belief recurred"), (2, "Fixes are small")])
def test_cli_lists_non_recurring_beliefs_separately(tmp_path, monkeypatch, capsys, repeat_count, expected_finding):
    def handle_request(_, path, body):
        if path == "/v1/beliefs":
            return {"mc_beliefs": []}
        texts = [format_belief("Fixes are small")] * repeat_count + [format_belief("I am 2 authors")]
        beliefs_by_chunk = asyncio.run(count_votes([NARRATIVE], [texts], embed_identically))
        merged_beliefs = asyncio.run(merge_chunks(beliefs_by_chunk, embed_identically))
        return {"beliefs": [belief.model_dump() for belief in merged_beliefs]}

    monkeypatch.setattr(Client, "send_with_retries", handle_request)
    Repository(tmp_path).commit("Start")
    main(["beliefs", str(tmp_path)])
    recurring_section, non_recurring_section = capsys.readouterr().out.split("Said only once")
    assert expected_finding in recurring_section
    assert "I am 2 authors" in non_recurring_section
