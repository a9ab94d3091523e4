"""A model hub on this machine."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from strata.shm.errors import InputError

REPOSITORY = "tests/tiny"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the one repository of a model hub."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self.answer())

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        hub.requests.append(("RANGE" if span else self.command, path.rpartition("/")[2]))
        status, body, headers = 200, b"", {"X-Repo-Commit": hub.commit}
        if path == f"/api/models/{REPOSITORY}":
            files = [file.relative_to(hub.folder) for file in hub.folder.rglob("*") if file.is_file()]
            siblings = [{"rfilename": str(file)} for file in files]
            body = json.dumps({"id": REPOSITORY, "sha": hub.commit, "siblings": siblings} | hub.info).encode()
        elif path.startswith(f"/{REPOSITORY}/resolve/"):
            body = (hub.folder / path.split("/", 5)[5]).read_bytes()
            if span and hub.has_ranges:
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
                hub.range_bytes += len(body)
        else:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        self.send_response(status)
        for key, value in (
            headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests, server.commit, server.info = folder, [], "a" * 40, {}
        server.has_ranges, server.range_bytes = True, 0
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def never(*_):
    pytest.fail("slow work began")


def too_large(size):
    raise InputError(f"no room for {size}")


def downloads(hub):
    return [name for method, name in hub.requests if method == "GET" and "." in name]
