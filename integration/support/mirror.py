"""conda-forge over plain HTTP on loopback. Wine cannot finish the check for revoked certificates that rattler asks of it."""

import contextlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import rattler
import requests


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        url = rattler.Channel("conda-forge").base_url + self.path.removeprefix("/conda-forge/")
        with requests.request(self.command, url, headers={"Accept-Encoding": "identity"}, stream=True) as answer:
            self.send_response(answer.status_code)
            if "Content-Length" in answer.headers:
                self.send_header("Content-Length", answer.headers["Content-Length"])
            self.end_headers()
            shutil.copyfileobj(answer.raw, self.wfile)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def conda_forge_mirror():
    """Give the value for CONDA_CHANNEL_ALIAS."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
