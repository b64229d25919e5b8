"""Generate small repositories with known habits, and count how many reach the top five of `appellate beliefs`."""

import argparse
import io
import json
import random
import re
import tempfile
from contextlib import redirect_stdout
from itertools import combinations
from pathlib import Path

from benchmarks.support.arguments import add_url_argument
from deployments.cli.main import main as run_cli
from tests.support.beliefs.repository import Repository

HABITS = ["owner", "tests", "releases", "committer"]  # the prompt's examples do not include "committer"
PEOPLE = ["Ana", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana"]
DIRECTORIES = ["billing", "network", "search", "storage", "parser", "auth", "cache", "report"]
FILE_NAMES = ["client", "queue", "model", "index", "schema", "worker", "limits", "format"]
VERBS = ["Fix", "Speed up", "Simplify", "Extend", "Rename", "Check"]
TOPICS = ["retries", "timeouts", "paging", "logging", "sorting", "defaults", "errors", "locking"]


class SyntheticRepository:
    """A generated git history of sixteen commits that exhibits `habits` and none of the other `HABITS`."""

    def __init__(self, directory: Path, habits: tuple[str, ...], seed: int) -> None:
        self.habits = habits
        self._random = random.Random(seed)
        self._repository = Repository(directory)
        *self.people, self.lead = self._random.sample(PEOPLE, 4)
        self.directories = self._random.sample(DIRECTORIES, 3)
        for cycle_index in range(4):
            self._add_cycle(cycle_index)

    def _add_cycle(self, cycle_index: int) -> None:
        """Add four commits: only changes, or with the "releases" habit two changes, a merge and a tagged release."""
        git = self._repository.run_git
        self._commit_change(self.directories[0])
        if "releases" not in self.habits:
            for directory in self._random.sample(self.directories, 3):
                self._commit_change(directory)
            return
        branch = f"topic-{cycle_index}"
        git("switch", "-c", branch)
        self._commit_change(self._random.choice(self.directories))
        git("switch", "main")
        git("merge", "--no-ff", "-m", f"Merge {branch}", branch)
        git("branch", "-d", branch)
        author = self._random.choice(self.people)
        self._commit(f"Version 1.{cycle_index}", {"VERSION": f"1.{cycle_index}\n"}, author)
        git("tag", f"v1.{cycle_index}")

    def _commit_change(self, directory: str) -> None:
        """Commit a change to a random file in `directory`. With the "owner" habit, `people[0]` owns the first one."""
        if "owner" not in self.habits:
            author = self._random.choice(self.people)
        elif directory == self.directories[0]:
            author = self.people[0]
        else:
            author = self._random.choice(self.people[1:])
        name = self._random.choice(FILE_NAMES)
        content = f"value = {self._random.random()}\n"
        files = {f"{directory}/{name}.py": content}
        if "tests" in self.habits:
            files[f"tests/test_{name}.py"] = f"# {content}"
        self._commit(f"{self._random.choice(VERBS)} {self._random.choice(TOPICS)}", files, author)

    def _commit(self, subject: str, files: dict, author: str) -> None:
        committer = self.lead if "committer" in self.habits else author
        self._repository.commit(subject, files, committer, author)

    def check_claims(self, statement: str) -> dict[str, bool]:
        """Return the habits that `statement` asserts, each with whether the assertion is true of this repository."""
        words = set(re.findall(r"[a-z]+", statement.lower()))
        people = [name for name in PEOPLE if name.lower() in words]
        directories = [name for name in DIRECTORIES if name in words]

        def matches(pattern: str) -> bool:
            return bool(re.search(pattern, statement.lower()))

        claims = {}
        if people and directories and matches(r"\bown|responsib|maintain|in charge|\bonly\b|always"):
            claims["owner"] = (people, directories) == (self.people[:1], self.directories[:1])
            names_single_file = matches(rf"{directories[0]}/ ?\w+\.py")
            if claims["owner"] and names_single_file:  # the habit concerns the whole directory
                del claims["owner"]
        if matches(r"\btest") and matches(r"\bwith\b|together|alongside|accompan|same commit|whenever"):
            claims["tests"] = True
        if matches(r"releas|\btag|version") and matches(r"merg"):
            claims["releases"] = not matches(r"(releas|tag)\w*.*before.*merg|merg\w*.*(after|follows?) .*releas")
        if (
            people
            and matches(r"\bcommit(s|ted|ter)\b")
            and matches(r"others|other people|everyone|every change|all (the )?changes")
        ):
            claims["committer"] = people == [self.lead]
        return {habit: is_correct and habit in self.habits for habit, is_correct in claims.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_url_argument(parser)
    parser.add_argument("--seed", type=int, default=100, help="seeds below 100 were used for tuning")
    parser.add_argument("--repositories", type=int, default=6, choices=range(1, 7))
    options = parser.parse_args()
    habit_count = 0
    detected_counts = dict.fromkeys(HABITS, 0)
    finding_count = 0
    false_finding_count = 0
    habit_pairs = list(combinations(HABITS, 2))[: options.repositories]
    for seed, habits in enumerate(habit_pairs, options.seed):
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()) as output:
            repository = SyntheticRepository(Path(directory), habits, seed)
            run_cli(["beliefs", directory, "--top", "5", "--seed", "1", "--format", "json", "--url", options.url])
        print(habits)
        detected_habits = set()
        for belief in json.loads(output.getvalue())["beliefs"]:
            claims = repository.check_claims(belief["statement"])
            print(f"  {belief['statement']} {claims}", flush=True)
            detected_habits |= {habit for habit, is_true in claims.items() if is_true}
            if belief["recurred"] and belief.get("matching_commits") != 0:
                finding_count += 1
                false_finding_count += not all(claims.values())
        habit_count += len(habits)
        for habit in detected_habits:
            detected_counts[habit] += 1
    print(f"In the top five: {sum(detected_counts.values())} of {habit_count} habits; by kind, {detected_counts}")
    print(f"Of {finding_count} beliefs shown as findings, {false_finding_count} assert a false habit")


if __name__ == "__main__":
    main()
