"""A loopback HTTP server with the two routes that `appellate verify` calls."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeVerifyService:
    """A text that starts with `hard` escalates, and one that starts with `audit` is audited. A test may set:

    - `get_item_error(text, attempt_index)`, which may return an error code for that item.
    - `get_request_error(texts)`, which may return a `(status, code)`; a status of None closes the connection.
    """

    def __init__(self):
        self.task = {
            "model": "verifier",
            "task": "topic",
            "fields": ["text"],
            "labels": ["A", "B"],
            "definition": None,
            "reference_id": "first",
            "status": "in_force",
            "certificate_id": "first",
        }
        self.get_item_error = lambda text, attempt_index: None
        self.get_request_error = lambda texts: None
        self.attempt_counts = Counter()
        self.billed_counts = Counter()  # escalations that succeeded, by text
        self.reference_call_count = 0
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def handle_verify(self, body):
        assert body["allow_partial"] and body["wait_for_audits"]
        texts = [item["fields"]["text"] for item in body["items"]]
        if request_error := self.get_request_error(texts):
            status, code = request_error
            return status, {"error": f"request failed with {code}", "code": code}
        with self._lock:
            results = [self._decide_text(text) for text in texts]
            self.reference_call_count += sum(result["reference_calls"] for result in results)
        return 200, {"results": results}

    def _decide_text(self, text):
        code = self.get_item_error(text, self.attempt_counts[text])
        self.attempt_counts[text] += 1
        if code:
            return {"error": f"item failed with {code}", "code": code, "reference_calls": 2, "audited": False}
        is_escalated = text.startswith("hard")
        is_audited = text.startswith("audit")
        if is_escalated:
            self.billed_counts[text] += 1
        return {
            "decision": text.upper(),
            "escalate": is_escalated,
            "served_by": "reference" if is_escalated else "learned",
            "certificate_id": self.task["certificate_id"],
            "reference_calls": int(is_escalated or is_audited),
            "audited": is_audited,
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send_json(200, {"tasks": [self.server.service.task]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, content = self.server.service.handle_verify(body)
        if status is None:
            self.close_connection = True
        else:
            self._send_json(status, content)

    def _send_json(self, status, content):
        payload = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass
