"""The page's files, and the two routes that only it calls."""

import asyncio
import functools
from importlib import resources
from pathlib import PurePath

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from strata.pipeline.engine import Engine
from strata.pipeline.server.json_body import JsonBody
from strata.pipeline.server.page import markdown, monitor
from strata.pipeline.server.replies import error_response, json_response
from strata.shm.errors import InputError, StrataError

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The browser enforces this too: only the page's own scripts run, and nothing loads from elsewhere.
    "Content-Security-Policy": "default-src 'self'; style-src-attr 'unsafe-inline'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MAX_MARKDOWN_BYTES = 128 << 10  # the page shows a longer block as plain text


class _Markdown(msgspec.Struct):
    text: str


@functools.cache
def static_files() -> dict[str, tuple[bytes, str]]:
    """Each path's content and media type. These hold no data and need no API key; the page asks for it."""
    return {
        "/" if file.name == "index.html" else f"/static/{file.name}": (file.read_bytes(), media_type)
        for file in (resources.files(__package__) / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }


def page_routes(engine: Engine) -> list[Route]:
    rendering = asyncio.Lock()  # one at a time, so that the threads leave the event loop its turn

    async def show_file(request: Request) -> Response:
        content, media_type = static_files()[request.scope["path"]]
        return Response(content, headers=_HEADERS, media_type=media_type)

    def show_monitor(request: Request) -> Response:  # not async, so it waits on another thread
        try:
            return json_response(monitor.snapshot(engine))
        except StrataError as error:
            return error_response(request.scope["path"], error)

    async def render_markdown(request: Request) -> Response:
        try:
            text = await _read_text(request)
        except StrataError as error:
            return error_response(request.scope["path"], error)
        async with rendering:
            return json_response(await asyncio.to_thread(markdown.render, text))

    return [
        *(Route(path, show_file) for path in static_files()),
        Route("/page/monitor", show_monitor),
        Route("/page/markdown", render_markdown, methods=["POST"]),
    ]


async def _read_text(request: Request) -> str:
    body = JsonBody(_MAX_MARKDOWN_BYTES)
    try:
        async with asyncio.timeout(10):
            async for chunk in request.stream():
                body.add(chunk)
        return msgspec.convert(body.decode(), _Markdown).text
    except (msgspec.ValidationError, ClientDisconnect, TimeoutError):
        raise InputError('the body must be {"text": MARKDOWN}', "invalid_json") from None
