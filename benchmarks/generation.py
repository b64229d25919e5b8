"""Compare streamed chat over HTTP with a native llama.cpp, in 16 and in 8 bits. Starts every server."""

import asyncio
import json
import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.support import peers
from benchmarks.support.arguments import build_parser
from benchmarks.support.data import read_boolq
from benchmarks.support.timing import PRODUCTION_ENVIRONMENT, Measurement, compare_throughput
from tests.support.cluster import Cluster

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PRECISIONS = {"16-bit": ("none", "F16"), "8-bit": ("w8a8", "Q8_0")}  # Appellate's quantization, and the GGUF type
SCENARIO_NAMES = ["one_stream", "eight_streams", "first_token", "fifth_turn", "quoting", "grounded"]


class Reply(NamedTuple):
    text: str
    token_count: int
    first_token_s: float  # since the request was sent
    last_token_s: float


def build_user_message(content: str) -> dict:
    return {"role": "user", "content": content}


def stream_chats(url: str, conversations: list[list[dict]], max_tokens: int) -> list[Reply]:
    """Stream a greedy completion of each conversation, concurrently."""

    async def stream_chat(session, messages):
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        text = ""
        token_count = 0
        first_token_s = None
        start_time = time.perf_counter()
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                if text and first_token_s is None:
                    first_token_s = time.perf_counter() - start_time
                token_count = (chunk.get("usage") or {}).get("completion_tokens", token_count)
        last_token_s = time.perf_counter() - start_time
        return Reply(text, token_count, first_token_s or math.nan, last_token_s)

    async def stream_all():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            return await asyncio.gather(*(stream_chat(session, messages) for messages in conversations))

    return asyncio.run(stream_all())


class Scenarios:
    """One `measure_*` runner for each of `SCENARIO_NAMES`. Every round uses new BoolQ rows, to avoid cache hits."""

    def __init__(self, rows: list[dict]) -> None:
        self._rows = rows

    def _build_story_prompt(self, index: int) -> str:
        return f"Write a long story about this question: {self._rows[index]['question']}"

    def _build_document(self, start: int) -> str:
        """Return the first 620 words of the passages from index `start` on."""
        return " ".join(" ".join(row["passage"] for row in self._rows[start : start + 20]).split()[:620])

    def measure_one_stream(self, url: str, round_index: int) -> Measurement:
        """Measure the decode rate of a single request."""
        return self._measure_decode(url, self._build_story_prompt(round_index))

    def measure_eight_streams(self, url: str, round_index: int) -> int:
        """Return the number of tokens that eight concurrent requests generate."""
        start = 10 + 8 * round_index
        conversations = [[build_user_message(self._build_story_prompt(index))] for index in range(start, start + 8)]
        return sum(reply.token_count for reply in stream_chats(url, conversations, 96))

    def measure_first_token(self, url: str, round_index: int) -> Measurement:
        """Measure the time to first token after a 620-word document."""
        prompt = f"{self._build_document(100 + 20 * round_index)}\n\nWhat is this about?"
        [reply] = stream_chats(url, [[build_user_message(prompt)]], 4)
        return Measurement(1, reply.first_token_s)

    def measure_fifth_turn(self, url: str, round_index: int) -> Measurement:
        """Measure the time to first token in the fifth turn of a conversation."""
        messages = [build_user_message(f"{self._build_document(300 + 20 * round_index)}\n\nWhat is this about?")]
        for turn in range(5):
            [reply] = stream_chats(url, [messages], 16)
            question = self._rows[300 + 20 * round_index + turn]["question"]
            messages += [{"role": "assistant", "content": reply.text}, build_user_message(f"{question}?")]
        return Measurement(1, reply.first_token_s)

    def measure_quoting(self, url: str, round_index: int) -> Measurement:
        """Measure the decode rate of a reply that repeats a passage of its prompt."""
        rows = self._rows[500 + 2 * round_index : 502 + 2 * round_index]
        sources = "\n\n".join(f"Source {source_number}: {row['passage']}" for source_number, row in enumerate(rows, 1))
        return self._measure_decode(url, f"{sources}\n\nRepeat source 1 word for word.")

    def measure_grounded(self, url: str, round_index: int) -> Measurement:
        """Measure the decode rate of an answer to a question about a passage."""
        row = self._rows[600 + round_index]
        return self._measure_decode(
            url, f"{row['passage']}\n\nUsing only the text above, answer in full: {row['question']}?"
        )

    def _measure_decode(self, url: str, prompt: str) -> Measurement:
        """Return the count and duration of the tokens that follow the reply's first token."""
        [reply] = stream_chats(url, [[build_user_message(prompt)]], 96)
        return Measurement(reply.token_count - 1, reply.last_token_s - reply.first_token_s)


def compute_perplexity(cluster: Cluster, passages: list[str]) -> float:
    body = {"prompt": passages, "echo": True, "logprobs": 0, "max_tokens": 0}
    choices = cluster.post("/v1/completions", body)["choices"]
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-statistics.fmean(logprobs))


def main() -> None:
    parser = build_parser(__doc__, has_url=False)
    parser.add_argument("--llama-server", type=Path, default="llama-server")
    parser.add_argument("--only", nargs="+", choices=SCENARIO_NAMES, default=SCENARIO_NAMES)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--skip", type=int, default=1000, help="the rows before this index were used for tuning")
    options = parser.parse_args()
    scenarios = Scenarios(read_boolq(options.data)[options.skip :])
    for precision in options.precision:
        quantization, gguf_type = PRECISIONS[precision]
        config = {"models": {"generator": {"kind": "generator", "model": MODEL, "quantization": quantization}}}
        with (
            tempfile.TemporaryDirectory() as directory,
            Cluster(directory, config, env=PRODUCTION_ENVIRONMENT) as cluster,
            peers.start_llama_cpp(options.llama_server, Path(directory), MODEL, gguf_type) as llama_cpp_url,
        ):
            urls = {"appellate": cluster.wait_until_ready().url, "llama.cpp": llama_cpp_url}
            passages = [row["passage"] for row in read_boolq(options.data)[-40:]]
            print(f"perplexity, {precision}: {compute_perplexity(cluster, passages):.3f}")
            for name in options.only:
                measure = getattr(scenarios, f"measure_{name}")
                runners = {server_name: partial(measure, url) for server_name, url in urls.items()}
                round_count = 3 if name == "eight_streams" else 5
                compare_throughput(f"{name}, {precision}", "per second", runners, round_count=round_count)


if __name__ == "__main__":
    main()
