"""Every message that travels over ZeroMQ, grouped by its receiver."""

from typing import Literal

from msgspec import Struct

from strata.model.text.chat import Delta, Json, ToolCall
from strata.workers.request import SamplingParams

FinishReason = Literal["stop", "length", "cancelled"]


class Message(Struct, tag=True, kw_only=True):
    pass


class Lookups(Struct, frozen=True):
    """Expert lookups, by the tier that computed them."""

    primary: int = 0
    other_gpu: int = 0
    pcie: int = 0
    cpu: int = 0

    def __add__(self, other: "Lookups") -> "Lookups":
        return Lookups(
            self.primary + other.primary,
            self.other_gpu + other.other_gpu,
            self.pcie + other.pcie,
            self.cpu + other.cpu,
        )

    @property
    def total(self) -> int:
        return self.primary + self.other_gpu + self.pcie + self.cpu


class TokenLogprobs(Struct, frozen=True):
    token: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: list[tuple[int, float]]  # the likeliest tokens, each with its log-probability


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Result(Struct, frozen=True, kw_only=True):
    text: str  # the content alone
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tokens: list[int]  # of the whole answer, with the stop id if there was one
    finish_reason: FinishReason
    stop: str | int | None = None  # the stop string or id that ended it
    usage: Usage
    reasoning_tokens: int = 0
    lookups: Lookups = Lookups()
    seed: int | None = None  # None for a greedy request
    logprobs: list[TokenLogprobs] | None = None  # one for each token, on request
    prompt_logprobs: list[TokenLogprobs] | None = None
    spellings: dict[int, bytes] = {}  # the bytes of each token that `logprobs` names
    state_hash: dict[str, str] | None = None
    drafted: int = 0  # draft tokens that were tried
    accepted: int = 0
    # From the request's arrival to its first batch, its first token and its last.
    queued_s: float = 0.0
    first_token_s: float = 0.0
    last_token_s: float = 0.0

    @property
    def message(self) -> Json:
        """The assistant's message, for the next turn of the chat."""
        calls = [
            {"id": f"call_{n}", "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for n, c in enumerate(self.tool_calls)
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in optional.items() if v}


# To any worker, from the supervisor.


class Stop(Message):
    """Save what is to be saved, and exit with 0."""


# To the router, from the supervisor.


class Generate(Message):
    """The reply is Done."""

    request: int
    body: bytes  # a Request in JSON, which only the router's preparers decode
    updates: Literal["none", "gathered", "each_token"] = "none"
    group: int | None = None  # the requests of a group start together, after its CloseGroup


class Cancel(Message):
    request: int


class CloseGroup(Message):
    group: int


class Tokenize(Message):
    """The reply is Tokenized."""

    request: int
    body: bytes  # a Request in JSON, whose prompt is wanted
    bos: bool = False  # this field and the next apply only to raw text
    control_tokens: bool = True
    pieces: bool = False


class Describe(Message):
    """The reply is Abilities."""

    request: int


# To the primary, from the router.


class Start(Message):
    """The primary answers with Token messages. After `max_tokens` or a stop id it waits for End."""

    request: int
    tokens: list[int]  # at least one, and len(tokens) + max_tokens <= context
    max_tokens: int  # at least 1
    params: SamplingParams
    stop_ids: list[int]
    grammar: str | None = None  # for llguidance, which has accepted it
    turns: list[int] = []  # where each message but the first starts
    answered: int = 0  # how many of the last tokens are the answer so far, if the router continues one
    age_s: float = 0.0  # since its first Start, so that it keeps its place in the queue


class Hold(Message):
    """The requests between a hold's beginning and its end start together."""

    begins: bool


class Vocabulary(Message):
    """It comes before the first grammar, so that the primary need not read the model file again."""

    metadata: bytes  # the tokenizer's keys, in MessagePack


class End(Message):
    """The router ends every started request, since only it sees stop strings. The reply is Ended."""

    request: int
    kept_tokens: int  # generated tokens that count, the last one included; the primary may be further on
    state_hash: bool


class Score(Message):
    """Goes from the supervisor to the primary, through the router. The reply is Scored."""

    request: int
    tokens: list[int]  # at most a context
    logits: bool = False
    alternatives: int = 0  # how many of the likeliest tokens to report at each position


# To the primary, from the supervisor.


class AskStatistics(Message):
    request: int
    detailed: bool = False  # fills in `by_expert` and `other_sizes`, which takes up to a second


# To each device, from the CPU worker and the planner; and to the planner, from each device.


class ArenaAllocated(Message):
    """Its pages are final, so a device can pin them while the experts are loaded."""


class CacheOffer(Message):
    worker: str
    cache_bytes: int
    pinned_bytes: int = 0  # of a primary or stage: how much of the arena's start it has pinned


class CacheFilled(Message):
    """The device has read its first experts, so the disk is free for others."""


class Placement(Message):
    offsets: list[int]  # [layer * experts + expert], in the device's cache; -1 if absent


class PeerAccess(Message):
    """From a primary to its peers: the handle that maps its workspace, or why there is none."""

    handle: bytes = b""
    cache_start: int = 0
    problem: str | None = None


# To a stage, from the primary. It handles them in order.


class StagePass(Message):
    kind: int  # a Pass
    rows: int
    segments: int
    advance: int
    batch: bytes  # from Batch.dump


class StageCall(Message):
    """A method of Storage. Pages, states and digests travel in the stage's hand-off."""

    method: Literal[
        "write_page_table",
        "resize_kv",
        "copy_page",
        "read_page",
        "write_page",
        "read_state",
        "write_state",
        "digests",
    ]
    numbers: list[int]


# To the router, from the primary.


class Token(Message):
    request: int
    token: int
    logprobs: TokenLogprobs | None = None


class Prefilled(Message):
    """Follows each batch that leaves a prompt unfinished."""

    request: int
    tokens: int  # of the prompt that are done, cached ones included


class Ended(Message):
    request: int
    state_hash: dict[str, str] | None
    cached_tokens: int = 0
    lookups: Lookups = Lookups()  # of the steps up to the one that gave its last kept token
    drafted: int = 0  # draft tokens that were tried
    accepted: int = 0
    queued_s: float = 0.0  # from Start to its first batch


# To the supervisor.


class Progress(Message):
    task: str
    done: int
    total: int  # bytes


class Notice(Message):
    """A warning for the user."""

    text: str


class Ready(Message):
    worker: str
    description: str = ""  # such as the device and its cache, for the start-up line


class Alive(Message):
    """The heartbeat."""

    worker: str


class Failed(Message):
    """The worker cannot go on."""

    worker: str
    reason: str
    bad_input: bool = False


class Tokenized(Message):
    request: int
    tokens: list[int]
    pieces: list[bytes] = []  # each token's bytes, on request


class Abilities(Message):
    request: int
    sampling: SamplingParams  # the model's defaults
    sampling_source: Literal["file", "family", "greedy"]
    reasons: bool
    tools: bool
    fills_middle: bool
    bos_token: str | None
    eos_token: str | None


class Update(Message):
    """What is new in an answer. The first has no deltas, and says that the request was admitted."""

    request: int
    deltas: list[Delta] = []
    prompt_tokens: int = 0
    prefilled: int = 0  # in reports of a long prompt's progress: how many of its tokens are done
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first
    logprobs: list[TokenLogprobs] = []  # of the tokens since the previous Update, without a stop id
    spellings: dict[int, bytes] = {}  # the bytes of each token that `logprobs` names


class Done(Message):
    request: int
    result: Result


class Refused(Message):
    """One request failed, and the engine goes on. From the primary it goes by the router, with no End."""

    request: int
    code: str
    message: str
    bad_input: bool = False
    parameter: str | None = None
    prompt_tokens: int | None = None  # of a prompt that is too long


class Scored(Message):
    """From the primary, through the router."""

    request: int
    logprobs: list[float]  # of tokens[1:]
    logits: bytes | None = None  # float32 [tokens, vocabulary]
    top: list[list[tuple[int, float]]] = []  # with alternatives: for each of tokens[1:], the likeliest first


class DiskUse(Struct, frozen=True, kw_only=True):
    """What steps have read of the experts. The disk is no tier: these lookups count under a tier too."""

    lookups: int = 0  # that needed a read from the disk
    bytes: int = 0  # all that was read, wrongly predicted experts included
    wait_s: float = 0.0  # the time that layers waited for an expert
    wait_bytes: int = 0  # the bytes that arrived while they waited


class ExpertRam(Struct, frozen=True, kw_only=True):
    bytes: int  # that hold experts
    pinned_bytes: int  # of those
    reads: str  # "direct", "buffered", or "buffered and dropped" where direct reads are refused
    is_loading: bool
    loaded_bytes: int  # read in the background
    bounced_bytes: int  # fetched from unpinned RAM, through the bounce buffer
    written_back_bytes: int  # evicted from a GPU while RAM had no copy


class Phase(Struct, kw_only=True):
    """Totals over the decode steps, or over those with any prefill row. Stored reports fix these names."""

    rounds: int = 0  # steps
    rows: int = 0  # computed, drafts included
    tokens: int = 0  # committed
    seconds: float = 0.0
    # Totals in ms: plan, quantize, jobs, run (all the CPU's expert work), fetch, gpu_wait.
    milliseconds: dict[str, float] = {}
    lookups: Lookups = Lookups()
    disk: DiskUse = DiskUse()
    fetched_bytes: int = 0  # of experts, over the link
    fetched_ahead: int = 0  # experts that were prefetched on a prediction
    used_ahead: int = 0  # those of them that their layer then chose


class CacheSize(Struct, kw_only=True):
    fraction: float  # of all experts' bytes
    bytes: int
    hit_rate: float  # over all replayed lookups


class Drafts(Struct, kw_only=True):
    offered: int = 0
    accepted: int = 0
    windows: dict[int, int] = {}  # decode steps, by their number of rows


class HelperTotals(Struct, kw_only=True):
    worker: str
    direct: bool  # a peer that has access to its primary's memory
    cache_bytes: int
    lookups: int
    filled_bytes: int  # of experts that it has taken in since the start
    seconds: float  # from finding work in its queue to having returned the rows


class Statistics(Message):
    request: int
    device: str
    layers: int
    experts: int
    top_k: int
    expert_bytes: int  # all of them
    cache_bytes: int  # on all devices
    device_bytes: int  # all that the primary holds on its device
    prompt: Phase
    decode: Phase
    drafts: Drafts
    running: int  # requests that hold a slot
    waiting: int
    used_pages: int  # of KV, by the running requests
    total_pages: int = 0  # the most that they can have together
    device_memory: dict[str, int] = {}  # device_bytes by use, as it is now: trunk, KV, expert cache...
    helpers: list[HelperTotals] = []
    ram: ExpertRam | None = None
    location_names: list[str] = []  # "disk", "RAM", and then the devices' workers
    locations: bytes = b""  # [layer * experts + expert]: the index of the fastest one that holds it now
    disk_by_expert: list[list[int]] | None = None  # [layer][expert] of DiskUse.lookups
    by_expert: list[list[list[int]]] | None = None  # [layer][expert][tier], tiers in the order of Lookups
    other_sizes: list[CacheSize] | None = None  # this run's routing, replayed through the planner
