"""A loopback mock of the Hugging Face Hub routes that download one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c0ffee" + "0" * 34


def _build_response_body(path, files):
    """Return a file's content, the file listing or the repository's metadata, according to the URL `path`."""
    if "/resolve/" in path:
        return files.get(path.rpartition("/")[2], b"")
    if "/tree/" in path:
        listing = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        return json.dumps(listing).encode()
    return json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files = {file.name: file.read_bytes() for file in self.server.model_directory.iterdir()}
        body = _build_response_body(self.path.split("?")[0], files)
        self.send_response(200 if self.server.is_up else 503)
        self.send_header("content-length", len(body))
        self.send_header("etag", hashlib.sha1(body).hexdigest())
        self.send_header("x-repo-commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_repository(model_directory):
    """Serve `model_directory` as a Hub repository. Every response is a 503 until `is_up` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.model_directory = Path(model_directory)
        server.is_up = False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
