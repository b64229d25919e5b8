"""`appellate narrative` and `appellate beliefs`."""

import json
import sys
from argparse import Namespace
from multiprocessing.pool import ThreadPool
from typing import Any

from tqdm import tqdm

from deployments.beliefs.git_history import read_commits
from deployments.beliefs.narrative import split_chunks, truncate_file_list
from deployments.beliefs.relevance import rerank_by_history
from deployments.beliefs.report import format_report, render_markdown_table, render_text_table
from deployments.cli.client import Client
from deployments.common.errors import ContextLengthError, SetupError
from deployments.schemas.beliefs import RankedBelief

ChunkBeliefs = list[dict[str, Any]]  # the `mc_beliefs` of one response


def print_narrative(options: Namespace) -> None:
    """Print one line for each commit in `options.range`."""
    for commit in read_commits(options.repo, options.range, options.count):
        print(commit)


def run(options: Namespace) -> None:
    """Request beliefs about each chunk of the repository's narrative, then merge, rank and print them."""
    commits = read_commits(options.repo, options.range, options.count)
    chunks = split_chunks("\n".join(map(str, commits)))
    if not chunks:
        raise SetupError(f"{options.repo} has no commits in {options.range}")
    client = Client(options.url)
    beliefs_by_chunk = _request_all_chunks(client, options, chunks)
    response = _post_and_warn(client, "/v1/beliefs/merge", {"chunks": beliefs_by_chunk})
    merged_beliefs = [RankedBelief.model_validate(belief) for belief in response["beliefs"]]
    ranked_beliefs = rerank_by_history(merged_beliefs, "\n".join(chunks))[: options.top]
    _print_beliefs(ranked_beliefs, len(beliefs_by_chunk), options)


def _request_all_chunks(client: Client, options: Namespace, chunks: list[str]) -> list[ChunkBeliefs]:
    """Request `chunks` in parallel, with a progress bar. Return the results in the order of the chunks."""

    def request_by_index(index: int) -> tuple[int, list[ChunkBeliefs]]:
        return index, _request_chunk(client, options, chunks[index])

    with ThreadPool(options.parallel) as pool:  # it uses daemon threads, so Ctrl-C does not wait for their requests
        results = pool.imap_unordered(request_by_index, range(len(chunks)))
        results_by_index = dict(tqdm(results, total=len(chunks), unit="chunk", smoothing=0))
    return [beliefs for index in range(len(chunks)) for beliefs in results_by_index[index]]


def _request_chunk(client: Client, options: Namespace, chunk: str) -> list[ChunkBeliefs]:
    """Return the beliefs of `chunk` or, if it exceeds the context length, of each part that it is split into."""
    body = {
        "model": options.model,
        "mc_passes": options.passes,
        "seed": options.seed,
        "max_new_tokens": options.max_new_tokens,
        "narrative": chunk,
    }
    try:
        return [_post_and_warn(client, "/v1/beliefs", body)["mc_beliefs"]]
    except ContextLengthError:
        return [beliefs for part in _split_long_chunk(chunk) for beliefs in _request_chunk(client, options, part)]


def _split_long_chunk(chunk: str) -> list[str]:
    """Return the two halves of `chunk` or, if it is a single commit, that commit with half of its files."""
    lines = chunk.splitlines()
    if len(lines) > 1:
        middle = len(lines) // 2
        return ["\n".join(lines[:middle]), "\n".join(lines[middle:])]
    truncated_line = truncate_file_list(chunk)
    if truncated_line is None:
        commit_hash = chunk.split()[1]
        raise ContextLengthError(f"commit {commit_hash} exceeds the model's context length, even without its files")
    return [truncated_line]


def _post_and_warn(client: Client, path: str, body: dict[str, Any]) -> dict[str, Any]:
    """POST `body` and return the response. Print its `warning`, if it has one, to stderr."""
    response = client.send_with_retries(path, body)
    if "warning" in response:
        tqdm.write(f"appellate: {response['warning']}", sys.stderr)
    return response


def _print_beliefs(beliefs: list[RankedBelief], chunk_count: int, options: Namespace) -> None:
    """Print `beliefs` in `options.format`."""
    if options.format == "json":
        records = [belief.model_dump() for belief in beliefs]
        content = {"total_chunks": chunk_count, "mc_passes": options.passes, "beliefs": records}
        print(json.dumps(content, indent=2, ensure_ascii=False))
    elif beliefs:
        render_table = render_markdown_table if options.format == "markdown" else render_text_table
        print(format_report(beliefs, options.passes, chunk_count, render_table))
    else:
        print("No pass produced a belief in the expected layout; see constrain_beliefs in the config.", file=sys.stderr)
