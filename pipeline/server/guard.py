"""Decides who may use the server."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.pipeline.protocols.errors import Rejection
from strata.pipeline.server.page.routes import static_files
from strata.pipeline.server.replies import error_response
from strata.pipeline.server.settings import Settings, is_loopback


class Guard(CORSMiddleware):
    """Checks Host, Origin and the API key, and gives allowed origins their CORS headers.

    Any web page can make a browser send a request to a loopback address. Its Origin header shows that.
    If the page's own name was pointed at this machine (DNS rebinding), its Host header does.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        # The key is checked inside the CORS layer: a preflight has no key, and a page may read its 401.
        super().__init__(
            self._with_key, allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )
        self._guarded = app
        self._settings = settings
        self._allowed = {name.lower() for name in settings.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if rejection := self._foreign_request(Headers(scope=scope)):
            await error_response(scope["path"], rejection)(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def is_allowed_origin(self, origin: str) -> bool:
        return self._is_own(origin)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        key, path, app = self._settings.api_key, scope["path"], self._guarded
        if key and not _is_public(path) and not _has_key(Headers(scope=scope), key):
            advice = "send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            rejection = Rejection(401, f"the API key is missing or wrong; {advice}", "invalid_api_key")
            app = error_response(path, rejection)
        await app(scope, receive, send)

    def _foreign_request(self, headers: Headers) -> Rejection | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._settings.is_local and not self._is_own(f"//{host}"):
            return _foreign("Host", host)
        # With a key, a page from this server itself is safe under any name: a foreign one lacks the key.
        is_own_page = self._settings.api_key and origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not is_own_page and not self._is_own(origin):
            return _foreign("Origin", origin)
        return None

    def _is_own(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name in self._allowed


def _is_public(path: str) -> bool:
    """Whether the path is served without the API key."""
    return path == "/health" or path in static_files()


def _foreign(header: str, value: str) -> Rejection:
    message = f"the {header} {value[:100]!r} is not allowed; `strata serve --allow-host NAME` adds one"
    return Rejection(403, message, f"foreign_{header.lower()}")


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode(), key.encode()) for each in given)
