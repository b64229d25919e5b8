"""Formats ranked beliefs as a plain-text or Markdown report."""

import re
import shutil
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from deployments.beliefs.narrative import escape_control_characters
from deployments.schemas.beliefs import RankedBelief

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_{}\[\]<>|#!~&$@]|:(?=//)")
_FALLBACK_TERMINAL_SIZE = (110, 24)
_MIN_TABLE_WIDTH = 70


class TableRow(NamedTuple):
    votes: str
    interval: str
    chunks: str
    confidence: str
    statement: str
    evidence: str


_HEADER = TableRow("Votes", "95% interval", "Chunks", "Stated", "Belief", "Evidence")


def format_report(
    beliefs: list[RankedBelief], pass_count: int, chunk_count: int, render_table: Callable[[list[TableRow]], str]
) -> str:
    """Return a table for each category of `beliefs`: recurring, generated once, and matched by no commit."""
    recurring_rows = []
    single_rows = []
    unsupported_rows = []
    for belief in beliefs:
        row = build_table_row(belief, pass_count, chunk_count)
        if belief.matching_commits == 0:
            unsupported_rows.append(row)
        elif belief.recurred:
            recurring_rows.append(row)
        else:
            single_rows.append(row)
    if recurring_rows:
        paragraphs = ["Beliefs that recurred:", render_table(recurring_rows)]
    else:
        paragraphs = ["No belief recurred in a second pass or a second chunk, so this run has no findings."]
    if single_rows:
        paragraphs += ["Said only once, and so no better than noise:", render_table(single_rows)]
    if unsupported_rows:
        paragraphs += ["Not borne out by the history:", render_table(unsupported_rows)]
    return "\n\n".join(paragraphs)


def build_table_row(belief: RankedBelief, pass_count: int, chunk_count: int) -> TableRow:
    """Format the fields of `belief` as table cells, with control characters escaped."""
    evidence = ", ".join(belief.evidence.commits + belief.evidence.files) or "none"
    if not belief.citations_exist:
        evidence = f"NOT IN THE HISTORY: {evidence}"
    if belief.matching_commits:
        evidence += f"; matching commits: {belief.matching_commits}"
    lower_bound, upper_bound = belief.interval
    return TableRow(
        votes=f"{belief.votes}/{pass_count}",
        interval=f"{lower_bound:.2f}-{upper_bound:.2f}",
        chunks=f"{belief.chunks}/{chunk_count}",
        confidence=belief.confidence,
        statement=escape_control_characters(belief.statement),
        evidence=escape_control_characters(evidence),
    )


def render_markdown_table(rows: list[TableRow]) -> str:
    """Return `rows` as a Markdown table with a header. Markdown syntax, HTML and URLs in the cells are escaped."""

    def render_row(row: TableRow) -> str:
        cells = [_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in row]
        return "| " + " | ".join(cells) + " |"

    delimiter_row = "|---" * len(_HEADER) + "|"
    return "\n".join([render_row(_HEADER), delimiter_row, *map(render_row, rows)])


def render_text_table(rows: list[TableRow]) -> str:
    """Return `rows` as a table with a header, wrapped to the terminal width. Evidence goes below each statement."""
    width = max(shutil.get_terminal_size(_FALLBACK_TERMINAL_SIZE).columns, _MIN_TABLE_WIDTH)
    lines = []
    for row in [_HEADER, *rows]:
        columns = f"{row.votes:<7}{row.interval:<14}{row.chunks:<9}{row.confidence:<8}"
        indent = " " * len(columns)
        lines += textwrap.wrap(row.statement, width, initial_indent=columns, subsequent_indent=indent)
        if row is not _HEADER:
            lines += textwrap.wrap(
                f"[{row.evidence}]",
                width,
                initial_indent=indent,
                subsequent_indent=indent + " ",
                break_on_hyphens=False,
            )
    return "\n".join(lines)
