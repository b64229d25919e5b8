"""Builds git histories for the tests."""

import os
import subprocess

DATE = "2026-03-02T10:00:00+01:00"


class Repository:
    """A new git repository in which every commit has the date `DATE`."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)
        self.run_git("init", "-b", "main")

    def run_git(self, *args, committer="Ana", author="Ana"):
        """Run git with `args`, ignoring the user's git config, and return its stdout."""
        identity = {"GIT_AUTHOR_NAME": author, "GIT_COMMITTER_NAME": committer, "EMAIL": "a@example.org"}
        settings = {"GIT_AUTHOR_DATE": DATE, "GIT_COMMITTER_DATE": DATE, "GIT_CONFIG_GLOBAL": os.devnull}
        environment = os.environ | identity | settings
        command = ["git", *args]
        process = subprocess.run(
            command, cwd=self.directory, env=environment, check=True, capture_output=True, text=True
        )
        return process.stdout.strip()

    def commit(self, subject, files=(), committer="Ana", author="Ana"):
        """Commit `files` and return the hash. Each path maps to text, bytes, or None to delete the file."""
        for name, content in dict(files).items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        self.run_git("add", "-A")
        self.run_git(
            "commit", "--allow-empty", "--allow-empty-message", "-m", subject, committer=committer, author=author
        )
        return self.run_git("rev-parse", "HEAD")
