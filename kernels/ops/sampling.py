"""The end of a pass, where tokens are sampled, and the hidden state that an MTP layer drafts from."""

from strata.kernels import abi
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.batch import token_set_bytes
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.activations import ELEMENTWISE_MODULE

_MODULE = module("sampling")
_PART_THREADS, _BLOCKS_PER_PROCESSOR = 256, 16


def sample(ops: Trace, logits: Rows) -> None:
    """Ends a pass with a token for each row that gets logits."""
    ops.vocabulary = logits.width
    ops.add(
        SAMPLE,
        logits=logits.values,
        bias=Runtime.LOGIT_BIAS,
        token_sets=Runtime.TOKEN_SETS,
        near_sets=ops.scratch(abi.TOKEN_SETS * token_set_bytes(logits.width), ops.limits.logits_rows),
        candidates=ops.scratch(8 * logits.width, ops.limits.logits_rows),
        states=ops.scratch(abi.SAMPLE_STATE_BYTES, ops.limits.logits_rows),
        samples=Runtime.SAMPLES,
        vocabulary=logits.width,
    )


def start_drafting(ops: Trace, hidden: Rows) -> None:
    """From here on the ops are the MTP layer's. It reads `hidden` as the step or the last draft left it."""
    carry(ops, hidden)
    ops.start_draft_pass()
    ops.add(GATHER, source=_carried(ops, hidden), target=hidden.values, width=hidden.width)


def carry(ops: Trace, hidden: Rows) -> None:
    """Keeps the rows that get logits for the next draft."""
    ops.add(GATHER, source=hidden.values, target=_carried(ops, hidden), width=hidden.width, outputs_only=True)


def _carried(ops: Trace, hidden: Rows) -> Buffer:
    return ops.shared(GATHER, lambda: Buffer(Region.TABLES, 4 * ops.limits.logits_rows * hidden.width))


def _launch_sample(cuda: Launcher, args: abi.SampleArgs) -> None:
    rows, teams = cuda.logits_rows, abi.SAMPLE_PARTS
    while teams > 1 and teams * rows > _BLOCKS_PER_PROCESSOR * cuda.target.processors:
        teams //= 2
    for kernel in ("scan_logits", "gather_candidates"):
        cuda.launch(_MODULE, kernel, (rows, teams), _PART_THREADS, args)
    cuda.launch(_MODULE, "sample_tokens", rows, abi.SAMPLE_THREADS, args)


def _launch_gather(cuda: Launcher, args: abi.GatherArgs) -> None:
    cuda.launch(ELEMENTWISE_MODULE, "gather_rows", (cuda.rows_of(args), ceil(args.width, 4 * 128)), 128, args)


SAMPLE = OpType(
    name="sample",
    args=abi.SampleArgs,
    modules=lambda args, target: [_MODULE],
    launch=_launch_sample,
    reference=reference.greedy,
)
GATHER = OpType(
    name="gather",
    args=abi.GatherArgs,
    modules=lambda args, target: [ELEMENTWISE_MODULE],
    launch=_launch_gather,
    reference=reference.gather,
)
