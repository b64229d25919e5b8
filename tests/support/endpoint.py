"""A mock OpenAI-compatible chat endpoint on loopback, whose answers and failures a test controls."""

import json
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.provider_behaviors import BEHAVIORS, DECISION, LABEL, PROMPT, build_completion, build_error

_CALL_BEHAVIORS = [behavior for behavior in BEHAVIORS if behavior.scope == "call"]
_PROMPT_BEHAVIORS = [behavior for behavior in BEHAVIORS if behavior.scope == "prompt"]
_FIELD_BEHAVIORS = [behavior for behavior in BEHAVIORS if behavior.scope == "field"]


class Endpoint:
    """A test may set these attributes at any time:

    - `answer(prompt)` returns the label, or None for a context length error.
    - `fault(call_number)` may return a `(status, headers)` to fail that request with.
    - `select_behavior(prompt, attempt_index)` may return a row of `provider_behaviors.BEHAVIORS`.
    - `field_behaviors` lists the rows that reject a request field.
    - `model` is the `model` of each reply: a string, a function of the call number, or None to omit it.
    - `delay_s` delays every response, and `slow_reply_s` those of the `slow_reply` row.

    `calls` records every HTTP request, and `answered` the prompt of every billed one.
    """

    def __init__(self, answer, supports_response_format=True):
        self.answer = answer
        self.supports_response_format = supports_response_format
        self.fault = lambda call_number: None
        self.select_behavior = lambda prompt, attempt_index: None
        self.field_behaviors = []
        self.model = "mock-2026-01-01"
        self.delay_s = 0
        self.slow_reply_s = 0.3
        self.calls = []
        self.answered = []
        self.max_concurrency = 0
        self._concurrency = 0
        self._attempt_counts = Counter()
        self._select_prompt_behavior = lambda prompt: None
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def call_count(self):
        return len(self.calls)

    @property
    def billed_counts(self):
        """The number of billed requests for each prompt."""
        return Counter(self.answered)

    def mix_behaviors(self, seed, transient_rate=0.03, permanent_rate=0.05):
        """Mix in every row but those of scope "account". The draws do not depend on the order of the requests.

        A share `permanent_rate` of the prompts always get one row of scope "prompt". A share `transient_rate` of the
        first requests for a prompt fail once. `temperature` is always rejected, and `response_format` for odd seeds.
        """

        def select_prompt_behavior(prompt):
            rng = random.Random(f"{seed} {prompt}")
            return rng.choice(_PROMPT_BEHAVIORS) if rng.random() < permanent_rate else None

        def select_behavior(prompt, attempt_index):
            rng = random.Random(f"{seed} {attempt_index} {prompt}")
            if rng.random() < transient_rate:
                return rng.choice(_CALL_BEHAVIORS)
            return select_prompt_behavior(prompt)

        rejected_fields = ["temperature", "response_format"] if seed % 2 else ["temperature"]
        self.field_behaviors = [
            random.Random(seed).choice([behavior for behavior in _FIELD_BEHAVIORS if behavior.rejected_field == name])
            for name in rejected_fields
        ]
        self._select_prompt_behavior = select_prompt_behavior
        self.select_behavior = select_behavior

    def get_expected_outcome(self, prompt):
        """Under `mix_behaviors`, return `DECISION` or the permanent error code for this whole prompt."""
        behavior = self._select_prompt_behavior(prompt)
        return behavior.expected_outcome if behavior else DECISION

    def handle_request(self, path, headers, body):
        """Return the response's status, headers and body."""
        with self._lock:
            self.calls.append({"at": time.monotonic(), "path": path, "headers": headers, **body})
            call_number = len(self.calls)
            self._concurrency += 1
            self.max_concurrency = max(self.max_concurrency, self._concurrency)
        try:
            time.sleep(self.delay_s)
            return self._build_response(call_number, body)
        finally:
            with self._lock:
                self._concurrency -= 1

    def _build_response(self, call_number, body):
        prompt = body["messages"][-1]["content"]
        if fault := self.fault(call_number):
            return *fault, json.dumps(build_error(f"failed on {prompt}"))
        if "response_format" in body and not self.supports_response_format:
            return 400, {}, json.dumps(build_error("response_format is not supported"))
        for behavior in self.field_behaviors:
            if behavior.rejected_field in body:
                return self._apply_behavior(behavior, prompt, call_number)
        with self._lock:
            attempt_index = self._attempt_counts[prompt]
            self._attempt_counts[prompt] += 1
        if behavior := self.select_behavior(prompt, attempt_index):
            return self._apply_behavior(behavior, prompt, call_number)
        label = self.answer(prompt)
        if label is None:
            return 400, {}, json.dumps({"error": {"code": "context_length_exceeded"}})
        self.answered.append(prompt)
        content = json.dumps({"label": label}) if "response_format" in body else label
        return 200, {}, json.dumps(self._add_model(build_completion(content), call_number))

    def _apply_behavior(self, behavior, prompt, call_number):
        body = behavior.body
        label = ""
        if behavior.is_billed:
            self.answered.append(prompt)
            label = self.answer(prompt) or ""
            body = self._add_model(body, call_number)
        if behavior.is_slow:
            time.sleep(self.slow_reply_s)
        content = body if isinstance(body, str) else json.dumps(body)
        content = content.replace(LABEL, json.dumps(label)[1:-1]).replace(PROMPT, json.dumps(prompt)[1:-1])
        return behavior.status, behavior.headers, content

    def _add_model(self, body, call_number):
        model = self.model(call_number) if callable(self.model) else self.model
        return {**body, "model": model} if model else body


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, headers, text = self.server.endpoint.handle_request(self.path, self.headers, body)
        if status is None:
            self.close_connection = True
            return
        content = text.encode()
        try:
            self.send_response(status)
            for name, value in {**headers, "content-length": len(content)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)
        except ConnectionError:  # the client aborted the request
            self.close_connection = True

    def log_message(self, *_):
        pass
