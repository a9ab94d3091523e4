"""A model hub on this machine."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from strata.model.sources import download
from strata.shm.errors import InputError

REPOSITORY = "tests/tiny"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the one repository of a model hub."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            body = self.answer()
            if len(body) > 1 << 16 and self.server.drops:  # the connection ends after so many bytes
                body = body[: self.server.drops.pop(0)]
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        hub.requests.append((self.command, path.rpartition("/")[2]))
        status, body, headers = 200, b"", {"X-Repo-Commit": hub.commit}
        if path == f"/api/models/{REPOSITORY}":
            files = [file.relative_to(hub.folder) for file in hub.folder.rglob("*") if file.is_file()]
            siblings = [{"rfilename": str(file)} for file in files]
            body = json.dumps({"id": REPOSITORY, "sha": hub.commit, "siblings": siblings} | hub.info).encode()
        elif path.startswith(f"/{REPOSITORY}/resolve/"):
            body = (hub.folder / path.split("/", 5)[5]).read_bytes()
            headers["ETag"] = hashlib.sha256(body).hexdigest()
            body = hub.damage(body)
            if span and hub.has_ranges:
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        else:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests, server.commit, server.info = folder, [], "a" * 40, {}
        server.has_ranges, server.sent_bytes, server.drops, server.damage = True, 0, [], lambda body: body
        server.cache = tmp_path / "hub"
        monkeypatch.setattr(download, "RETRY_WAITS_S", (0, 0))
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


def too_large(header):
    raise InputError(f"no room for {sum(tensor.nbytes for tensor in header.tensors.values())}")


def downloads(hub):
    """The names of the files that are whole in the hub's cache."""
    return sorted({path.name for path in hub.cache.glob("*/snapshots/**/*") if path.is_file()})
