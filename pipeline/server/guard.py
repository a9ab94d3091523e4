"""Decides who may use the server."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.pipeline.protocols.call import Rejection
from strata.pipeline.server.responses import error_response
from strata.pipeline.server.settings import Settings, is_loopback


class Guard:
    """Any web page can make a browser send to a loopback address. Origin gives such a request away, and Host
    does when the page's own name has been pointed here."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._allowed = {name.lower() for name in settings.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._rejection(scope["path"], Headers(scope=scope))
        await (error_response(scope["path"], rejection) if rejection else self._app)(scope, receive, send)

    def _rejection(self, path: str, headers: Headers) -> Rejection | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._settings.is_local and not self._is_own(f"//{host}"):
            return _foreign("Host", host)
        if origin is not None and not self._is_own(origin):
            return _foreign("Origin", origin)
        if self._settings.api_key and path != "/health" and not _has_key(headers, self._settings.api_key):
            advice = "send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            return Rejection(401, f"the API key is missing or wrong; {advice}", "invalid_api_key")
        return None

    def _is_own(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name in self._allowed


def _foreign(header: str, value: str) -> Rejection:
    message = f"the {header} {value[:100]!r} is not allowed; `strata serve --allow-host NAME` adds one"
    return Rejection(403, message, f"foreign_{header.lower()}")


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode(), key.encode()) for each in given)
