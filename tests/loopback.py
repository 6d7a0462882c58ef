"""A file server on this machine that redirects, as the real hosts do, and can be told to fail."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if not self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", f"/moved{self.path}")
            self.end_headers()
            return None
        content = self.server.files.get(Path(self.path).name, b"")
        self.send_response(404 if self.server.fault == "missing" or not content else 200)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        if self.server.fault != "cut with no length":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        if content := self.do_HEAD():
            fault = self.server.fault
            self.server.served += 1
            self.wfile.write(content[::-1] if fault == "changed" else content[:100] if "cut" in fault else content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(files):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fault, server.served = files, "", 0
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
