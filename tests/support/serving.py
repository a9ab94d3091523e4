"""Runs a real server on a free loopback port, in a thread, so that tests can also look at its engine."""

import contextlib
import http.client
import json
import threading

import anthropic
import openai
import psutil
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

from strata.pipeline import Engine
from strata.pipeline.server.app import Server
from strata.pipeline.server.settings import Settings, listen

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES = "/v1/responses"

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
OPENAI_TOOLS = [{"type": "function", "function": WEATHER | {"parameters": WEATHER_SCHEMA}}]
RESPONSES_TOOLS = [WEATHER | {"type": "function", "parameters": WEATHER_SCHEMA}]
ANTHROPIC_TOOLS = [WEATHER | {"input_schema": WEATHER_SCHEMA}]


def user(text):
    return [{"role": "user", "content": text}]


HI = {"messages": user("hi"), "max_tokens": 2}
ENDLESS = {"messages": user("hi"), "ignore_eos": True}


class Client:
    def __init__(self, port, key="unused"):
        self.port = port
        options = {"api_key": key, "max_retries": 0, "timeout": 120, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", **options)
        # For what OpenAI itself sends as null against the SDK's types: the first entry of an echo,
        # and finish_reason in a completion's stream.
        self.lenient_openai = openai.OpenAI(base_url=self.openai.base_url, api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}", **options)

    def send(self, path, body=None, headers=None):
        """The open connection. A body that is not a dict goes as it is."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None):
        """The status, and the body as JSON or text."""
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["content-type"] else text

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return {(s.name, *sorted(s.labels.values())): s.value for each in families for s in each.samples}

    def chat(self, messages, stream, **options):
        """The whole completion. The official client puts a streamed one together."""
        if not stream:
            return self.openai.chat.completions.create(model="any", messages=messages, **options)
        state = ChatCompletionStreamState()
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in self.openai.chat.completions.create(model="any", messages=messages, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def message(self, messages, stream, max_tokens=100, **options):
        options |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
        if not stream:
            return self.anthropic.messages.create(**options)
        with self.anthropic.messages.stream(**options) as events:
            return events.get_final_message()

    def respond(self, items, stream, **options):
        if not stream:
            return self.openai.responses.create(model="any", input=items, **options)
        with self.openai.responses.stream(model="any", input=items, **options) as events:
            return list(events)[-1].response


@contextlib.contextmanager
def serving(overrides, **settings):
    """Yields a Client that also has the `engine`."""
    settings = Settings(port=0, logs_requests=False, **settings)
    with listen(settings) as listener, Engine(overrides=overrides) as engine:
        client = Client(listener.getsockname()[1])
        client.engine = engine
        server = Server(engine, settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def paused(engine):
    """The primary takes no step meanwhile, however fast the machine is."""
    primary = psutil.Process(engine.health().pids["primary"])
    primary.suspend()
    try:
        yield
    finally:
        primary.resume()
