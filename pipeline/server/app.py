"""The routes, and the uvicorn server that carries them."""

import asyncio
import math
import socket
import time
from datetime import UTC, datetime

import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from strata.pipeline.engine import Engine
from strata.pipeline.protocols.base import model_name
from strata.pipeline.protocols.errors import Rejection
from strata.pipeline.protocols.response_store import ResponseStore
from strata.pipeline.protocols.routes import post_routes
from strata.pipeline.server.connections import Connection, Connections
from strata.pipeline.server.guard import Guard
from strata.pipeline.server.handler import Handler
from strata.pipeline.server.metrics import Metrics
from strata.pipeline.server.page.routes import page_routes
from strata.pipeline.server.replies import error_response, json_response
from strata.pipeline.server.settings import Settings

_SHUTDOWN_S = 3


def create_app(engine: Engine, settings: Settings) -> ASGIApp:
    metrics = Metrics(engine)
    store = ResponseStore()
    parsers = post_routes(store)
    handler = Handler(parsers, engine, settings, metrics)
    model = _describe_model(engine)

    async def list_models(_: Request) -> Response:
        page = {"has_more": False, "first_id": model["id"], "last_id": model["id"]}
        return json_response({"object": "list", "data": [model], **page})

    async def show_model(request: Request) -> Response:
        if request.path_params["id"] != model["id"]:
            raise HTTPException(404, f"the only model is {model['id']}")
        return json_response(model)

    async def show_or_delete_response(request: Request) -> Response:
        response_id = request.path_params["id"]
        if request.method == "DELETE" and store.remove(response_id):
            return json_response({"id": response_id, "object": "response", "deleted": True})
        if (found := store.find(response_id)) is None:
            raise HTTPException(404, "no such response is stored")
        return Response(found[0], media_type="application/json")

    async def show_tokenizer(_: Request) -> Response:
        abilities = engine.abilities
        return json_response({"bos_token": abilities.bos_token, "eos_token": abilities.eos_token})

    async def show_health(_: Request) -> Response:
        health = engine.health()
        return json_response({"ok": health.ok, "error": health.error}, 200 if health.ok else 503)

    def show_metrics(_: Request) -> Response:  # not async, so it waits for the engine on another thread
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        path, code = request.scope["path"], "not_found" if error.status_code == 404 else "method_not_allowed"
        message = f"{request.method} {path[:100]}: {error.detail}"
        response = error_response(path, Rejection(error.status_code, message, code))
        response.headers.update(error.headers or {})
        return response

    routes = [
        *(Route(path, handler, methods=["POST"]) for path in parsers),
        Route("/v1/responses/{id}", show_or_delete_response, methods=["GET", "DELETE"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{id:path}", show_model),
        Route("/tokenizer_info", show_tokenizer),
        Route("/health", show_health),
        Route("/metrics", show_metrics),
        *page_routes(engine),
    ]
    return Guard(Starlette(routes=routes, exception_handlers={HTTPException: refuse}), settings)


class Server(uvicorn.Server):
    """`run([listener])` returns when `should_exit` is set, on SIGINT or SIGTERM, or when a worker dies.

    It closes the engine.
    """

    def __init__(self, engine: Engine, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(engine, settings),
            loop="asyncio",
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            workers=1,
            timeout_keep_alive=math.ceil(settings.idle_s),
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        super().__init__(config)
        self._engine, self._idle_s = engine, settings.idle_s
        self._connections = Connections(
            lambda: Connection(config, self.server_state, {}), self.server_state.connections
        )
        self.failure: str | None = None  # of the engine, before the shutdown

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # Connections accepts in uvicorn's place
        self._accepting = [asyncio.create_task(self._connections.accept(each)) for each in sockets or []]

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second. Returns whether to stop."""
        if counter % 10 == 0:
            self._connections.close_idle(self._idle_s)
        return await super().on_tick(counter) or not self._engine.health().ok

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.failure = self._engine.health().error
        for task in self._accepting:
            task.cancel()
        await asyncio.to_thread(self._engine.close)  # first, so that each open answer ends with an error
        # Clients that are still sending, or read nothing, must not hold the shutdown up.
        asyncio.get_running_loop().call_later(_SHUTDOWN_S - 1, self._connections.close_all)
        await super().shutdown(sockets)


def _describe_model(engine: Engine) -> dict[str, object]:
    """In OpenAI's fields and Anthropic's at once."""
    name, now, context = model_name(engine.config), int(time.time()), engine.spec.context
    created_at = datetime.fromtimestamp(now, UTC)
    openai = {"id": name, "object": "model", "created": now, "owned_by": "strata", "max_model_len": context}
    anthropic = {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}
    return openai | anthropic | {"max_input_tokens": context}
