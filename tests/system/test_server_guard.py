"""Which hosts and web pages the server answers."""

import pytest
from running import settings
from serving import CHAT, HI, serving
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from strata.pipeline.server.guard import Guard
from strata.pipeline.server.settings import Settings


@pytest.fixture(scope="module")
def server(tiny_gguf):
    with serving(settings(tiny_gguf("granitemoe")), allowed_hosts=("Proxy.test",)) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "proxy.test", "Origin": "https://proxy.test"}, 200),
        ({"Host": "foreign.test"}, 403),
        ({"Host": "127.0.0.1.foreign.test"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "http://localhost.foreign.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(server, headers, status):
    assert server.fetch(CHAT, HI, headers)[0] == server.fetch("/v1/models", None, headers)[0] == status


def test_beyond_loopback_any_host_is_served_but_no_foreign_page():
    guard = Guard(None, Settings(host="0.0.0.0", no_api_key=True))
    assert guard._foreign_request(Headers({"host": "gpu.test"})) is None
    assert (
        guard._foreign_request(Headers({"host": "gpu.test", "origin": "http://foreign.test"})).status == 403
    )


def test_allowed_origins_get_cors_headers_even_without_the_key():
    app = Guard(PlainTextResponse("ok"), Settings(api_key="sesame", allowed_hosts=("ui.test",)))
    client = TestClient(app, "http://localhost")
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin in ("http://localhost:3000", "https://ui.test"):
        preflight = client.options(CHAT, headers={"Origin": origin, **asks})
        refused = client.post(CHAT, headers={"Origin": origin})
        served = client.post(CHAT, headers={"Origin": origin, "x-api-key": "sesame"})
        assert [each.status_code for each in (preflight, refused, served)] == [200, 401, 200]
        assert preflight.headers["access-control-allow-headers"] == "authorization"
        assert {each.headers["access-control-allow-origin"] for each in (preflight, refused, served)} == {
            origin
        }
    foreign = client.options(CHAT, headers={"Origin": "https://foreign.test", **asks})
    assert foreign.status_code == 403 and "access-control-allow-origin" not in foreign.headers
