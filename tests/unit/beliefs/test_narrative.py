import subprocess

import pytest

from deployments.beliefs.git_history import read_commits
from deployments.beliefs.narrative import extract_hashes_and_paths, truncate_file_list
from deployments.common.errors import SetupError
from tests.support.beliefs.repository import DATE, Repository

CLIENT_SOURCE = "class Client:\n    def send(self):\n        return 1\n\n    def retry(self):\n        return 2\n"
PROSE = "".join(f"line {index}\n" for index in range(20))


def read_narrative_lines(repository, *args):
    return list(map(str, read_commits(repository.directory, *args)))


def read_file_list(repository):
    """Return the file list in the narrative line of the newest commit."""
    return read_narrative_lines(repository, "HEAD", 1)[0].partition(" | ")[2]


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "repo")


def test_line_has_authors_refs_and_function_names(repository):
    first = repository.commit("Start", {"net/client.py": CLIENT_SOURCE})
    second = repository.commit("Fix retry", {"net/client.py": CLIENT_SOURCE.replace("2", "3")}, committer="Bo")
    repository.run_git("tag", "-a", "v2", "-m", "v2")
    assert read_narrative_lines(repository) == [
        f"{DATE} {second[:8]} (tag:v2,branch:main) Ana(a) & Bo(c) :: Fix retry | ~net/client.py+1/-1@{{retry}}",
        f"{DATE} {first[:8]} Ana(a+c) :: Start | +net/client.py+6/-0@{{Client,send,retry}}",
    ]
    assert (
        read_narrative_lines(repository, f"{first}..main")
        == read_narrative_lines(repository, "HEAD", 1)
        == read_narrative_lines(repository)[:1]
    )


def test_new_function_is_not_attributed_to_preceding_function(repository):
    repository.commit("Start", {"a.py": CLIENT_SOURCE, "b.c": "int add(int a)\n{\n\treturn a;\n}\n"})
    repository.commit(
        "More", {"a.py": CLIENT_SOURCE + "\n\ndef close():\n    pass\n", "b.c": "int add(int a)\n{\n\treturn 1;\n}\n"}
    )
    assert read_file_list(repository) == "~a.py+4/-0@{close} ~b.c+1/-1@{add}"


def test_change_symbols_and_special_characters(repository):
    repository.commit("Start", {"old name.txt": PROSE, "source.txt": PROSE.upper(), "gone": "x\n", "link": "y\n"})
    (repository.directory / "link").unlink()
    (repository.directory / "link").symlink_to("source.txt")
    changes = {"old name.txt": None, "größe 東京.txt": PROSE, "gone": None, "logo.png": b"\0\1", "a\nb": "z\n"}
    repository.commit(
        "A | ~fake+1/-1 :: b\x1b[2J", changes | {"source.txt": PROSE.upper() + "more\n", "twin.txt": PROSE.upper()}
    )
    assert read_file_list(repository) == (
        r"+a\nb+1/-0 -gone+0/-1 >old name.txt→größe 東京.txt(100%)+0/-0 ~link+1/-1 +logo.png+0/-0 "
        "~source.txt+1/-0 =source.txt→twin.txt(100%)+0/-0"
    )
    [line] = read_narrative_lines(repository, "HEAD", 1)
    assert line.isprintable()
    assert extract_hashes_and_paths(line)[1] == [
        r"a\nb",
        "gone",
        "old name.txt",
        "größe 東京.txt",
        "link",
        "logo.png",
        "source.txt",
        "twin.txt",
    ]


def test_file_list_is_limited_and_truncated(repository):
    repository.commit("Many", {f"f{index:02}": f"{index}\n" for index in range(53)})
    [line] = read_narrative_lines(repository)
    assert line.endswith("+f49+1/-0 ...+3more")
    assert truncate_file_list(line).endswith("+f24+1/-0 ...+28more")


def test_octopus_merge_and_empty_commit(repository):
    base = repository.commit("")
    tips = []
    for name in ("a", "b"):
        repository.run_git("checkout", "-b", name, base)
        tips.append(repository.commit(name, {name: name})[:8])
    repository.run_git("checkout", "main")
    repository.run_git("merge", "--no-ff", "-m", "Join", "a", "b")
    newest, *_, oldest = read_narrative_lines(repository)
    assert newest.endswith(f" MERGE {tips[0]},{tips[1]}→{base[:8]} :: Join")
    assert oldest == f"{DATE} {base[:8]} Ana(a+c) :: "


def test_empty_shallow_and_missing_repositories(repository, tmp_path):
    assert read_narrative_lines(repository) == []
    for index in range(3):
        repository.commit(f"Commit {index}", {f"f{index}": f"{index}\n"})
    subprocess.run(["git", "clone", "-q", "--depth=2", repository.directory.as_uri(), tmp_path / "shallow"], check=True)
    newest, boundary = map(str, read_commits(tmp_path / "shallow"))
    assert newest.endswith("| +f2+1/-0")
    assert boundary.endswith(":: Commit 1")
    for directory, revisions in [
        (tmp_path / "absent", "HEAD"),
        (repository.directory, "nothing"),
        (repository.directory, "--output=x"),
    ]:
        with pytest.raises(SetupError, match="git"):
            list(read_commits(directory, revisions))


def test_repository_config_cannot_run_commands(repository, tmp_path):
    repository.commit("Start", {".gitattributes": "* diff=own\n", "a.py": CLIENT_SOURCE})
    for key in ("diff.own.textconv", "diff.own.command", "diff.external"):
        repository.run_git("config", key, f"touch {tmp_path}/ran")
    assert "Client" in read_file_list(repository)
    assert not (tmp_path / "ran").exists()
