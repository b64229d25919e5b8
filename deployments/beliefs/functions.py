"""Extracts the names of the functions and classes that a patch changes."""

import re
from collections.abc import Iterable, Iterator

# git's diff driver selects the definition shown in a hunk header. A language with no driver uses the default rule.
_EXTENSIONS_BY_DRIVER = {
    "python": "py pyi",
    "cpp": "c h cc cpp cxx hpp cu",
    "golang": "go",
    "rust": "rs",
    "java": "java",
    "kotlin": "kt",
    "csharp": "cs",
    "ruby": "rb",
    "php": "php",
    "perl": "pl pm",
    "bash": "sh bash",
    "elixir": "ex exs",
    "default": "js jsx mjs ts tsx swift scala lua",
}
_DRIVER_BY_EXTENSION = {
    extension: driver for driver, extensions in _EXTENSIONS_BY_DRIVER.items() for extension in extensions.split()
}
GIT_ATTRIBUTES = "".join(
    f"*.{extension} diff={driver}\n" for extension, driver in _DRIVER_BY_EXTENSION.items() if driver != "default"
)
_MAX_LINE_LENGTH = 300
_STATEMENT_KEYWORDS = ("if", "for", "while", "switch", "return", "import")
_MODIFIERS = (
    r"(?:(?:export|default|pub(?:\(\w+\))?|public|private|protected|static|final|abstract|async|unsafe|local) )*"
)
_DEFINITION_KEYWORDS = "def|defp|class|fn|fun|func|function|sub|struct|enum|trait|interface"
_DEFINITION = re.compile(
    rf"\s*{_MODIFIERS}(?:{_DEFINITION_KEYWORDS}) (?:\([^)]*\) )?(\w+)\s*(?:[({{<:\[]|extends|implements|do|$)"
)
_UNINDENTED_SIGNATURE = re.compile(
    r"(?:\w[\w:<>*&, ]*[ *&])?(\w+)\([^;]*\)\s*\{\s*$|\w[\w:<>*& ]*[ *&](\w+)\([^;=]*\)\s*$"
)
_ANY_SIGNATURE = re.compile(r"(?:const|let|var) (\w+) = |(\w+)\s*\(")


def is_source_file(path: str) -> bool:
    """Return whether the extension of `path` is that of a supported programming language."""
    return path.rpartition(".")[2] in _DRIVER_BY_EXTENSION


def parse_changed_functions(log_lines: Iterable[str]) -> Iterator[tuple[str, list[list[str]]]]:
    """Parse `git log --patch --unified=0`. Yield each commit's hash, and the changed names in each of its files."""
    commit_hash = ""
    diff_header = ""
    hunk_header = None  # None before a file's first hunk, and "" after a hunk's first changed line
    names_by_file: list[dict[str, None]] = []  # each dict is an ordered set
    for line in log_lines:
        if line.startswith("commit "):
            if commit_hash:
                yield commit_hash, [list(names) for names in names_by_file]
            commit_hash = line.split()[1]
            names_by_file = []
            diff_header = ""
        elif line.startswith("diff --git "):
            if line != diff_header:  # a file that becomes a symlink has two patches with the same header
                names_by_file.append({})
            diff_header = line
            hunk_header = None
        elif line.startswith("@@ "):
            hunk_header = line.partition(" @@")[2].strip()
        elif hunk_header is not None and line[0] in "+-":
            code = line[1:_MAX_LINE_LENGTH]
            if not code.strip():
                continue
            if name := _find_changed_name(code, hunk_header):
                names_by_file[-1][name] = None
            hunk_header = ""
    if commit_hash:
        yield commit_hash, [list(names) for names in names_by_file]


def _find_changed_name(code: str, hunk_header: str) -> str | None:
    """Return the function or class that the changed line `code` defines, or else the enclosing one, or None."""
    if defined_name := _get_identifier(_DEFINITION.match(code) or _UNINDENTED_SIGNATURE.match(code)):
        return defined_name
    # The header names the definition above the hunk, which encloses the hunk only if that starts inside a body.
    is_inside_body = code[0] in " \t" and not code.lstrip().startswith("@")
    if not is_inside_body:
        return None
    return _get_identifier(_DEFINITION.match(hunk_header) or _ANY_SIGNATURE.search(hunk_header))


def _get_identifier(match: re.Match[str] | None) -> str | None:
    """Return the last group that `match` captured, or None if there is no match or that is a statement keyword."""
    if match is None:
        return None
    identifier = match[match.lastindex or 0]
    return None if identifier in _STATEMENT_KEYWORDS else identifier
