"""Formats and parses the narrative: a git history with one commit on each line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_FILES_PER_COMMIT = 50
_LINES_PER_CHUNK = 4
_MAX_FUNCTIONS_PER_FILE = 8
_DATE_AND_HASH = re.compile(r"\S+ ([0-9a-f]{7,40}) ")
_MAX_PATH_LENGTH = 1024
_CHANGE_SYMBOL = re.compile(r"[-+~>=]")
_CHANGE_STATISTICS = re.compile(r"(?P<similarity>\(\d+%\))?\+\d+/-\d+(?:@\{[^}]{0,1024}+\})?(?: |$)")
_PATH_CHARACTERS = re.compile(r"[\w./-]+")
_OMITTED_FILE_COUNT = re.compile(r"\.\.\.\+(\d+)more$")
_SEPARATOR = re.compile(r"(?<!\S)(\||::)(?!\S)")


class _FileEntry(NamedTuple):
    text: str
    paths: list[str]  # two for a rename or a copy


@dataclass
class FileChange:
    symbol: str  # + added, - deleted, ~ modified, > renamed, = copied
    path: str
    source_path: str | None = None  # of a rename or a copy
    similarity_percent: int = 0
    added_line_count: int = 0
    deleted_line_count: int = 0
    function_names: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        path = _escape_field(self.path)
        if self.source_path is not None:
            path = f"{_escape_field(self.source_path)}→{path}({self.similarity_percent}%)"
        entry = f"{self.symbol}{path}+{self.added_line_count}/-{self.deleted_line_count}"
        if self.function_names:
            entry += "@{" + ",".join(self.function_names[:_MAX_FUNCTIONS_PER_FILE]) + "}"
        return entry


@dataclass
class Commit:
    hash: str
    parents: list[str]
    date: str
    refs: list[str]
    author: str
    committer: str
    subject: str
    changes: list[FileChange] = field(default_factory=list)

    def __str__(self) -> str:
        prefix = f"{self.date} {self.hash[:8]}"
        subject = _escape_field(self.subject)
        if len(self.parents) > 1:
            merged_hashes = ",".join(parent[:8] for parent in self.parents[1:])
            return f"{prefix} MERGE {merged_hashes}→{self.parents[0][:8]} :: {subject}"
        if self.refs:
            prefix += f" ({_escape_field(','.join(self.refs))})"
        author = _escape_field(self.author)
        committer = _escape_field(self.committer)
        actors = f"{author}(a+c)" if author == committer else f"{author}(a) & {committer}(c)"
        entries = [str(change) for change in self.changes[:_MAX_FILES_PER_COMMIT]]
        return f"{prefix} {actors} :: {subject}{_format_file_list(entries, len(self.changes))}"


def split_chunks(narrative: str) -> list[str]:
    """Split the non-blank lines of `narrative` into chunks of `_LINES_PER_CHUNK` lines."""
    lines = [line for line in narrative.splitlines() if line.strip()]
    return ["\n".join(lines[start : start + _LINES_PER_CHUNK]) for start in range(0, len(lines), _LINES_PER_CHUNK)]


def extract_hashes_and_paths(narrative: str) -> tuple[list[str], list[str]]:
    """Return the distinct commit hashes and the distinct file paths that `narrative` lists."""
    hashes: list[str] = []
    paths: list[str] = []
    for line in narrative.splitlines():
        prefix = _DATE_AND_HASH.match(line)
        if prefix and " :: " in line:
            hashes.append(prefix[1])
            for entry in _parse_file_entries(line):
                paths += entry.paths
    return list(dict.fromkeys(hashes)), list(dict.fromkeys(paths))


def truncate_file_list(line: str) -> str | None:
    """Return `line` with the second half of its file list replaced by a count, or None if `line` lists no file."""
    entries = [entry.text for entry in _parse_file_entries(line)]
    if not entries:
        return None
    file_count = len(entries)
    if omitted := _OMITTED_FILE_COUNT.search(line):
        file_count += int(omitted[1])
    return line.rpartition(" | ")[0] + _format_file_list(entries[: len(entries) // 2], file_count)


def extract_words_and_paths(text: str) -> list[str]:
    """Return each run of word and path characters, without its trailing punctuation."""
    tokens = (token.rstrip("./-") for token in _PATH_CHARACTERS.findall(text))
    return [token for token in tokens if token]


def _parse_file_entries(line: str) -> Iterator[_FileEntry]:
    """Yield each entry in the file list of a narrative line."""
    # One regex for the symbol, the path and the statistics would rescan the path for every symbol in it.
    _, separator, files = line.rpartition(" | ")
    if not separator:
        return
    position = 0
    while symbol := _CHANGE_SYMBOL.search(files, position):
        statistics = _CHANGE_STATISTICS.search(files, symbol.end() + 1)
        if statistics is None:
            return
        if statistics.start() - symbol.end() > _MAX_PATH_LENGTH:
            position = statistics.start() - _MAX_PATH_LENGTH - 1
            continue
        path = files[symbol.end() : statistics.start()]
        paths = path.split("→", 1) if statistics["similarity"] else [path]
        yield _FileEntry(files[symbol.start() : statistics.end()].strip(), paths)
        position = statistics.end()


def _format_file_list(entries: list[str], file_count: int) -> str:
    """Return the end of a narrative line: `entries`, and how many of the commit's `file_count` files are omitted."""
    if not file_count:
        return ""
    if file_count > len(entries):
        entries = [*entries, f"...+{file_count - len(entries)}more"]
    return " | " + " ".join(entries)


def escape_control_characters(text: str) -> str:
    """Replace line breaks and terminal control characters by their backslash escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _escape_field(text: str) -> str:
    """Escape control characters, and replace the format's separators `|` and `::` by similar Unicode characters."""
    return _SEPARATOR.sub(lambda match: "¦" if match[0] == "|" else "∷", escape_control_characters(text))
