"""Reads a repository's commits with git. Only the CLI uses this: the server never opens a repository."""

import os
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from deployments.beliefs.functions import GIT_ATTRIBUTES, is_source_file, parse_changed_functions
from deployments.beliefs.narrative import Commit, FileChange
from deployments.common.errors import SetupError

_SYMBOL_BY_STATUS = {"A": "+", "D": "-", "R": ">", "C": "="}
_LABEL_BY_REF_PREFIX = {"refs/tags/": "tag:", "refs/heads/": "branch:", "refs/remotes/": "remote:"}
_HEADER_PLACEHOLDERS = ["%H", "%P", "%aI", "%D", "%aN", "%cN", "%s"]
# These options keep the user's and the repository's git config from changing the output or running a program.
_LOG_COMMAND = [
    "log",
    "--no-color",
    "--no-show-signature",
    "--no-notes",
    "--no-ext-diff",
    "--no-textconv",
    "--no-relative",
    "--date-order",
    "--root",
    "--no-diff-merges",
    "--encoding=UTF-8",
    "--submodule=short",
    "--ignore-submodules=none",
    "--find-renames",
    "--find-copies",
    "--diff-algorithm=myers",
    f"-O{os.devnull}",
]
_COMMITS_PER_BATCH = 200


def read_commits(repository: Path, revisions: str = "HEAD", max_count: int | None = None) -> Iterator[Commit]:
    """Yield the commits in the git revision range `revisions`, newest first."""
    shallow_hashes = _read_shallow_hashes(repository)
    options = ["--date-order"]
    if revisions == "HEAD":
        options.append("--ignore-missing")  # HEAD does not resolve in an empty repository
    if max_count:
        options.append(f"--max-count={max_count}")
    hashes = _run_git(repository, "rev-list", *options, "--end-of-options", revisions, "--").split()
    for start in range(0, len(hashes), _COMMITS_PER_BATCH):
        commits = list(_read_log(repository, hashes[start : start + _COMMITS_PER_BATCH]))
        for commit in commits:
            if commit.hash in shallow_hashes:  # its parents are missing, so git reports every file as added
                commit.changes = []
        _add_function_names(repository, {commit.hash: commit for commit in commits if commit.changes})
        yield from commits


def _read_shallow_hashes(repository: Path) -> set[str]:
    """Return the hashes of the boundary commits of a shallow clone, or an empty set for a full clone."""
    shallow_file = repository / _run_git(repository, "rev-parse", "--git-path", "shallow").removesuffix("\n")
    return set(shallow_file.read_text().split()) if shallow_file.exists() else set()


def _read_log(repository: Path, hashes: list[str]) -> Iterator[Commit]:
    """Yield the commits with these `hashes`, with their file changes but without function names."""
    options = ["--no-walk=unsorted", "-z", "--raw", "--numstat", "--decorate=full"]
    options += [f"--decorate-refs={prefix}" for prefix in _LABEL_BY_REF_PREFIX]
    options.append("--format=" + "%x00".join(_HEADER_PLACEHOLDERS))
    fields = deque(_run_git(repository, *_LOG_COMMAND, *options, *hashes, "--").split("\0"))
    while len(fields) > 1:  # the last field is the empty string after the final NUL
        header = [fields.popleft() for _ in _HEADER_PLACEHOLDERS]
        commit_hash, parents, date, decorations, author, committer, subject = header
        refs = _parse_refs(decorations)
        yield Commit(commit_hash.strip(), parents.split(), date, refs, author, committer, subject, _pop_changes(fields))


def _pop_changes(fields: deque[str]) -> list[FileChange]:
    """Remove one commit's `--raw` and `--numstat` records from the start of `fields`, and return its file changes."""
    changes = []
    while fields[0].lstrip("\n").startswith(":"):
        status = fields.popleft().split()[-1]
        symbol = _SYMBOL_BY_STATUS.get(status[0], "~")
        if status[0] in "RC":
            source_path = fields.popleft()
            changes.append(FileChange(symbol, fields.popleft(), source_path, similarity_percent=int(status[1:])))
        else:
            changes.append(FileChange(symbol, fields.popleft()))
    for change in changes:
        added, deleted, _ = fields.popleft().split("\t", 2)
        if added != "-":  # a binary file has no line counts
            change.added_line_count = int(added)
            change.deleted_line_count = int(deleted)
        if change.source_path is not None:  # its two paths follow as separate fields
            fields.popleft()
            fields.popleft()
    return changes


def _add_function_names(repository: Path, commits_by_hash: dict[str, Commit]) -> None:
    """Read the commits' patches, and set `function_names` on each change to a source file."""
    if not commits_by_hash:
        return
    options = ["--no-walk=unsorted", "--patch", "--unified=0", "--inter-hunk-context=0", "--format=commit %H"]
    with tempfile.NamedTemporaryFile("w") as attributes_file:
        attributes_file.write(GIT_ATTRIBUTES)
        attributes_file.flush()
        git_config = f"core.attributesFile={attributes_file.name}"
        with _stream_git(repository, "-c", git_config, *_LOG_COMMAND, *options, *commits_by_hash, "--") as stdout:
            for commit_hash, names_by_file in parse_changed_functions(line.decode(errors="replace") for line in stdout):
                for change, names in zip(commits_by_hash[commit_hash].changes, names_by_file, strict=True):
                    change.function_names = names if is_source_file(change.path) else []


def _parse_refs(decorations: str) -> list[str]:
    """Convert git's `%D` output to labelled refs, such as `tag:v2` and `branch:main`."""
    ref_names = [name.removeprefix("HEAD -> ").removeprefix("tag: ") for name in decorations.split(", ")]
    return [
        label + name.removeprefix(prefix)
        for prefix, label in _LABEL_BY_REF_PREFIX.items()
        for name in ref_names
        if name.startswith(prefix) and not name.endswith("/HEAD")
    ]


def _run_git(repository: Path, *args: str) -> str:
    """Run git in `repository` and return its stdout. Raise `SetupError` if it fails."""
    with _stream_git(repository, *args) as stdout:
        return stdout.read().decode(errors="replace")


@contextmanager
def _stream_git(repository: Path, *args: str) -> Iterator[IO[bytes]]:
    """Start git in `repository` and yield its stdout pipe. Raise `SetupError` after the block if git failed."""
    environment = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_WORK_TREE")}
    with tempfile.TemporaryFile() as stderr:
        command = ["git", "-C", str(repository), "-c", "core.fsmonitor=false", *args]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment) as process:
            assert process.stdout
            yield process.stdout
        if process.returncode:
            stderr.seek(0)
            raise SetupError(f"{repository}: git: {stderr.readline().decode(errors='replace').strip()}")
