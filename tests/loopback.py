"""Servers on this machine that answer as the real hosts do, and can be told to fail."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath

COMMIT = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


class Files(Handler):
    """Redirects once, and serves ranges."""

    def do_GET(self):
        server = self.server
        name = PurePosixPath(self.path).name
        if not self.path.startswith("/moved/"):
            return self.answer(302, {"Location": f"/moved{self.path}", "Content-Length": 0})
        if server.fault == "missing" or name not in server.files:
            return self.answer(404, {"Content-Length": 0})
        content = server.files[name][::-1] if server.fault == "changed" else server.files[name]
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")) if server.has_ranges else None
        start = int(asked[1]) if asked else 0
        server.starts += [start] * (self.command == "GET")
        server.tokens.append(self.headers.get("Authorization"))
        if start >= len(content):
            return self.answer(416, {"Content-Range": f"bytes */{len(content)}", "Content-Length": 0})
        headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if asked else {}
        if server.fault != "no length":
            headers["Content-Length"] = len(content) - start
        end = min(server.ends_at, start + server.most_at_once)
        return self.answer(206 if asked else 200, headers, content[start:end])


class Hub(Handler):
    """Hugging Face's, for a file that is stored in Xet. Its ETags are not the file's SHA-256; X-Linked-Etag is."""

    def do_GET(self):
        storage = self.server.storage
        name = PurePosixPath(self.path).name
        if storage.fault == "missing" or name not in storage.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT, "Content-Length": 0})
        content = storage.files[name]
        repository = self.path.partition("/resolve/")[0]
        token_route = f"{self.server.url}api/models{repository}/xet-read-token/{COMMIT}"
        headers = {
            "X-Repo-Commit": COMMIT,
            "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"',
            "X-Linked-Size": len(content),
            "X-Xet-Hash": hashlib.sha256(content[:4096]).hexdigest()[::-1],
            "Link": f'<{token_route}>; rel="xet-auth"',
            "Content-Length": 0,
        }
        if "xet-fileinfo" in self.headers.get("Accept", ""):
            return self.answer(200, headers)
        return self.answer(302, headers | {"Location": f"{storage.url}moved/{name}"})


@contextmanager
def _listening(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving(files):
    """`starts` records where each transfer began. A transfer breaks at `ends_at`, or after `most_at_once` bytes."""
    with _listening(Files) as server, _listening(Hub) as hub:
        server.files = files
        server.fault = ""
        server.starts = []
        server.tokens = []
        server.has_ranges = True
        server.ends_at = 1 << 40
        server.most_at_once = 1 << 40
        server.hub_url = hub.url
        hub.storage = server
        yield server
