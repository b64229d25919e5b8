"""Parses a narrative into events, and describes them in English for a model not fine-tuned on the format."""

import re
from typing import NamedTuple

from deployments.beliefs.narrative import extract_hashes_and_paths

_LINE_PATTERN = re.compile(
    r"\S+ (?P<commit>[0-9a-f]{7,40}) (?:(?P<merge>MERGE) \S+|(?:\((?P<refs>\S+)\) )?(?P<author>.*?)"
    r"(?:\(a\+c\)|\(a\) & (?P<committer>.{0,200}?)\(c\))) :: ?(?P<subject_and_files>.*)"
)
_MAX_LISTED_FILES = 6


class Event(NamedTuple):
    """One parsed line of a narrative."""

    commit: str
    author: str | None  # None for a merge
    committer: str | None  # None unless it differs from the author
    tags: list[str]
    subject: str
    paths: list[str]

    def __str__(self) -> str:
        if self.author is None:
            return f"{self.commit}: a branch was merged ({self.subject})."
        file_names = self.paths[:_MAX_LISTED_FILES]
        if len(self.paths) > _MAX_LISTED_FILES:
            file_names.append(f"{len(self.paths) - _MAX_LISTED_FILES} more files")
        files = " and ".join(file_names) or "no file"
        description = f"{self.commit}: {self.author} changed {files} ({self.subject})."
        if self.committer:
            description += f" {self.committer} committed it."
        if self.tags:
            description += f" It was tagged as release {self.tags[0]}."
        return description


def parse_events(narrative: str) -> list[Event]:
    """Return an event for each line that is in the narrative format, oldest first."""
    events = []
    for line in reversed(narrative.splitlines()):
        match = _LINE_PATTERN.fullmatch(line)
        if match is None:
            continue
        refs = (match["refs"] or "").split(",")
        tags = [ref.removeprefix("tag:") for ref in refs if ref.startswith("tag:")]
        subject = match["subject_and_files"].partition(" | ")[0]
        _, paths = extract_hashes_and_paths(line)
        events.append(Event(match["commit"], match["author"], match["committer"], tags, subject, paths))
    return events


def describe_events(narrative: str) -> str | None:
    """Return `narrative` as English sentences, oldest first, or None if a line is not in the narrative format."""
    events = parse_events(narrative)
    lines = [line for line in narrative.splitlines() if line.strip()]
    if len(events) != len(lines):
        return None
    return "\n".join(map(str, events))
