"""What a body becomes, whatever its API: Requests for the engine, and a way to write their reply."""

import contextlib
import functools
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import msgspec
from msgspec.structs import replace

from strata.model.text.chat import Json
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.pipeline.protocols.bodies import first_given
from strata.pipeline.protocols.errors import bad_parameter
from strata.pipeline.results import Result
from strata.shm.errors import StrataError
from strata.workers.messages import TokenLogprobs, Update
from strata.workers.request import Request

MAX_CHOICES = 256
_MAX_COPIED_BYTES = 64 << 20  # each choice sends the engine its own copy of the request


@dataclass(frozen=True)
class Stamp:
    """Names a reply. Every id in the reply is made from `id`, so equal stamps give equal replies."""

    id: str
    created: int
    model: str


class Events(ABC):
    """Writes one reply as server-sent events."""

    @abstractmethod
    def push(self, choice: int, update: Update) -> list[bytes]: ...

    @abstractmethod
    def finish(self, results: list[Result]) -> list[bytes]: ...

    @abstractmethod
    def fail(self, error: StrataError) -> list[bytes]: ...

    def streams_refusal(self, error: StrataError) -> bool:
        """Whether this error is sent as events even if the stream has not begun."""
        return False

    def ping(self) -> list[bytes]:
        """Keeps the client from timing out while the model is silent."""
        return [b": ping\n\n"]


class ApiRequest(ABC):
    """A body that asks for `samples` completions of each prompt. Each completion is a choice."""

    def __init__(self, prompts: Sequence[Request], stream: bool, samples: int = 1) -> None:
        self.prompts, self.stream, self.samples = list(prompts), stream, samples
        self.choices = len(prompts) * samples
        self.seed: int | None = None  # set by `submit`, unless the answers are greedy
        if self.choices > MAX_CHOICES:
            problem = f"n times the number of prompts is {self.choices}, and the limit is {MAX_CHOICES}"
            raise bad_parameter("n" if samples > 1 else "prompt", problem)
        copied = 0
        for prompt in prompts if self.choices > 1 else ():
            if (copied := copied + samples * len(msgspec.json.encode(prompt))) > _MAX_COPIED_BYTES:
                raise bad_parameter("n", f"the choices' prompts exceed {_MAX_COPIED_BYTES >> 20} MiB in all")

    @abstractmethod
    def reply(self, results: list[Result], stamp: Stamp) -> Json: ...

    @abstractmethod
    def events(self, stamp: Stamp) -> Events: ...

    def submit(
        self,
        engine: Engine,
        *,
        default_seed: int | None = None,
        today: date | None = None,
        on_update: Callable[[int, Update], None] | None = None,
    ) -> Future[list[Result]]:
        """A prompt's samples use the seeds `seed`, `seed + 1` and so on. Cancelling cancels all choices."""
        chosen = self.prompts[0].sampling.over(engine.sampling)
        seed = first_given(chosen.seed, default_seed, secrets.randbits(32)) or 0
        self.seed = seed if chosen.temperature else None
        futures: list[Future[Result]] = []
        try:
            with engine.together() if self.choices > 1 else contextlib.nullcontext():
                for choice in range(self.choices):
                    index, sample = divmod(choice, self.samples)
                    prompt = self.prompts[index]
                    sampling = replace(prompt.sampling, seed=(seed + sample) % 2**63)
                    listener = functools.partial(on_update, choice) if on_update else None
                    request = replace(prompt, sampling=sampling, today=today)
                    futures.append(engine.submit(request, on_update=listener))
        except StrataError:
            _cancel(futures)
            raise
        return _gather(futures)


def _gather(futures: list[Future[Result]]) -> Future[list[Result]]:
    """Ends with the last result or the first error. However it ends, the rest are cancelled."""
    gathered: Future[list[Result]] = Future()
    pending, lock = set(futures), threading.Lock()

    def take(future: Future[Result]) -> None:
        if future.cancelled():
            return
        with contextlib.suppress(InvalidStateError):  # `gathered` has ended already
            if error := future.exception():
                gathered.set_exception(error)
                return
            with lock:
                pending.discard(future)
                is_last = not pending
            if is_last:
                gathered.set_result([each.result() for each in futures])

    gathered.add_done_callback(lambda _: _cancel(futures))
    for future in futures:
        future.add_done_callback(take)
    return gathered


def _cancel(futures: list[Future[Result]]) -> None:
    for future in futures:
        future.cancel()


def model_name(config: Config) -> str:
    """A hub id, or the name of a file or folder without its path."""
    source = config.model.source or ""
    return Path(source).name.removesuffix(".gguf") if Path(source).is_absolute() else source


def seed_field(seed: int | None) -> Json:
    """No API has a place for the seed, so it is one more field. A greedy answer has none."""
    return {} if seed is None else {"seed": seed}


def visible_logprobs(result: Result) -> list[TokenLogprobs]:
    """Without the end token, which the text lacks too."""
    logprobs = result.logprobs or []
    return logprobs[:-1] if isinstance(result.stop, int) else logprobs


def logprob_entries(logprobs: list[TokenLogprobs], spellings: dict[int, bytes]) -> list[Json]:
    """In the form that chat completions and responses share."""

    def entry(token: int, logprob: float | None) -> Json:
        return {"token": token_text(spellings[token]), "logprob": logprob, "bytes": list(spellings[token])}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for each in logprobs
    ]


def token_text(spelling: bytes) -> str:
    """A token may hold part of a character. Escapes keep such tokens apart."""
    return spelling.decode(errors="backslashreplace")


def named_event(kind: str, **data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **data}))
