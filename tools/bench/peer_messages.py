"""What a comparison and its llama.cpp processes say to each other, as lines of JSON."""

from msgspec import Struct


class Load(Struct, frozen=True, tag=True, kw_only=True):
    """Sent again, it keeps the weights, closes the contexts, and takes the new `threads` and `context`."""

    path: str
    gpu: int | None
    cpu_layers: int  # with a GPU, the leading layers whose experts stay in RAM
    threads: int
    context: int
    pinned: bool = True  # else those experts are mapped, which starts sooner and copies more slowly
    cpu_library: str | None = None  # another build of its libggml-cpu.so
    announces: bool = False  # whether an extra reply says that the weights have their buffers


class Setting(Struct, frozen=True, tag=True, kw_only=True):
    """Opens a llama.cpp context, which keeps its own expert cache between runs."""

    name: str
    cpu_layers: int = 0
    ubatch: int
    flash_attention: bool | None = None  # None: llama.cpp chooses
    cache_bytes: int = 0
    cpu_share: float = 0.0
    decodes: bool = True  # false if another setting decodes in the same way
    longest_prompt: int | None = None  # beyond which another setting reads prompts at least as fast
    sequences: int = 1  # each has the whole of `Load.context`
    unified: bool = False  # whether they share one KV cache


class Time(Struct, frozen=True, tag=True):
    """Times the steps that read `continuation` one token at a time, or without one, the prompt.

    Before a continuation, a prompt that goes on from all that the context holds is not read again.
    """

    setting: str
    prompt: list[int]
    continuation: list[int]
    limit_s: float | None = None  # after which the rest of the continuation is left out


class TimeBatch(Struct, frozen=True, tag=True):
    """Times the work of giving each prompt its completion, with the setting's sequences in parallel."""

    setting: str
    prompts: list[list[int]]
    completions: list[list[int]]


class TimeTogether(Struct, frozen=True, tag=True):
    """Reads the prompts, and then times the steps that each read one token of every continuation."""

    setting: str
    prompts: list[list[int]]
    continuations: list[list[int]]


class Close(Struct, frozen=True, tag=True):
    setting: str


Request = Load | Setting | Time | TimeBatch | TimeTogether | Close


class Reply(Struct, frozen=True):
    seconds: float = 0.0
    steps: int = 0  # of a continuation
    version: str = ""
