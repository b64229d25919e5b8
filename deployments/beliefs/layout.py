"""The six-line text layout of a belief: its parser, and its grammar for constrained decoding."""

import json
import re

from deployments.beliefs.narrative import extract_hashes_and_paths, extract_words_and_paths
from deployments.schemas.beliefs import Belief, Evidence

_FIELD_LINE = re.compile(
    r"^[\s*#>\d.)_-]*(belief|evidence|commit|file|pattern|confidence)s?(?: \d+)?[*_ ]*:[*_]*\s*(.*)$",
    re.IGNORECASE,
)
# `second_level` matches a range, or the instruction's list of levels. Neither is a valid confidence.
_CONFIDENCE = re.compile(
    r"\b(?P<level>high|medium|low)\b(?P<second_level>\s*(?:[|/–-]|to|or)\s*(?:high|medium|low)\b)?"
)
_EMPTY_VALUES = {"", "none", "n/a", "-"}
_MIN_HASH_LENGTH = 7
_MAX_EXTRA_CITATIONS = 2  # commits, or files, after the first


def parse_beliefs(text: str, narrative: str) -> list[Belief]:
    """Return the complete beliefs in generated `text`, with their citations checked against `narrative`."""
    records: list[dict[str, str]] = []
    for match in filter(None, map(_FIELD_LINE.match, text.splitlines())):
        field_name = match[1].lower()
        if field_name == "belief":
            records.append({})
        if records:
            records[-1].setdefault(field_name, match[2].strip(" *"))
    beliefs = [_build_belief(record, narrative) for record in records]
    return [belief for belief in beliefs if belief is not None]


def build_layout_grammar(narrative: str) -> str:
    """Return a Lark grammar for up to three beliefs. Each cites commits of `narrative`, and the first one's files."""
    commits: list[tuple[str, list[str]]] = []
    for line in narrative.splitlines():
        line_hashes, paths = extract_hashes_and_paths(line)
        commits += [(commit_hash, paths) for commit_hash in line_hashes]
    citations = []
    for commit_hash, paths in commits or [("none", [])]:
        other_hashes = [other_hash for other_hash, _ in commits if other_hash != commit_hash]
        citations.append(_build_citation_expression(commit_hash, other_hashes, paths))
    return rf"""
start: belief ("\n\n" belief){{0,2}}
belief: "Belief:" SENTENCE "\nEvidence:\n- Commit: " cited "\n- Pattern:" SENTENCE "\nConfidence: " LEVEL
cited: {" | ".join(citations)}
SENTENCE: / [A-Z][A-Za-z']{{0,39}}( [^\s<>|]{{1,40}}){{3,28}}/
LEVEL: "high" | "medium" | "low"
"""


def _build_citation_expression(commit_hash: str, other_hashes: list[str], paths: list[str]) -> str:
    """Return a Lark expression for the values of `Commit:` and `Files:`, where the first commit is `commit_hash`."""
    extra_commits = _build_list_tail(other_hashes, min(len(other_hashes), _MAX_EXTRA_CITATIONS))
    first_file = " | ".join(json.dumps(path, ensure_ascii=False) for path in paths or ["none"])
    extra_files = _build_list_tail(paths, min(len(paths) - 1, _MAX_EXTRA_CITATIONS))
    return rf'"{commit_hash}" {extra_commits} "\n- Files: " ({first_file}) {extra_files}'


def _build_list_tail(items: list[str], max_count: int) -> str:
    """Return a Lark expression for up to `max_count` of `items`, each preceded by a comma."""
    if not items or not max_count:
        return ""
    alternatives = " | ".join(json.dumps(f", {item}", ensure_ascii=False) for item in items)
    return f"({alternatives}){{0,{max_count}}}"


def _build_belief(record: dict[str, str], narrative: str) -> Belief | None:
    """Return the belief whose field values are in `record`, or None if it lacks a statement or a valid confidence."""
    statement = record["belief"]
    # "<statement>" is the prompt's placeholder, which a model may copy.
    if statement == "<statement>" or not re.search(r"\w", statement):
        return None
    confidence = _CONFIDENCE.search(record.get("confidence", "").lower())
    if confidence is None or confidence["second_level"]:
        return None
    evidence = Evidence(
        commits=_clean_items(re.split(r"[,;\s]+", record.get("commit", ""))),
        files=_parse_file_list(record.get("file", ""), narrative),
        pattern=record.get("pattern", ""),
    )
    return Belief(
        statement=statement,
        evidence=evidence,
        confidence=confidence["level"],
        citations_exist=_has_valid_citations(evidence, narrative),
    )


def _clean_items(items: list[str]) -> list[str]:
    """Strip spaces and quotes from `items`, and drop duplicates and placeholders such as "none"."""
    stripped_items = (item.strip(" `'\"") for item in items)
    return list(dict.fromkeys(item for item in stripped_items if item.lower() not in _EMPTY_VALUES))


def _parse_file_list(text: str, narrative: str) -> list[str]:
    """Split `text` at commas, except those inside a path that `narrative` lists."""
    _, known_paths = extract_hashes_and_paths(narrative)
    paths_with_commas = [path for path in known_paths if "," in path and path in text]
    for path in paths_with_commas:
        text = text.replace(path, "")
    return paths_with_commas + _clean_items(text.split(","))


def _has_valid_citations(evidence: Evidence, narrative: str) -> bool:
    """Return whether `evidence` has at least one citation, and each cited commit and file occurs in `narrative`."""
    known_hashes, known_paths = extract_hashes_and_paths(narrative)
    if not known_hashes:  # free text, in which any word may be a hash or a path
        known_hashes = extract_words_and_paths(narrative)
        known_paths = known_hashes

    def is_known_hash(prefix: str) -> bool:
        return len(prefix) >= _MIN_HASH_LENGTH and any(known.startswith(prefix.lower()) for known in known_hashes)

    if not evidence.commits and not evidence.files:
        return False
    return all(map(is_known_hash, evidence.commits)) and all(path in known_paths for path in evidence.files)
