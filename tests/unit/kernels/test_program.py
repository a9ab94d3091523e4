"""Ops bind strictly, and a finished program gets its predictions."""

import subprocess
import sys

import pytest

from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.op import Op, Runtime
from strata.kernels.graph.program import Limits, Pass
from strata.kernels.graph.split import stage_program
from strata.kernels.ops.dense import MATMUL, NORM
from strata.kernels.ops.experts import EXPERTS, GATE
from strata.kernels.ops.sampling import SAMPLE
from strata.model.architectures import trace_model
from strata.model.gguf.reader import GgufFile

BUFFER = Buffer(Region.TABLES, 4)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (NORM, {"widht": 32}, "NormArgs has no field 'widht'"),
        (GATE, {"router": [{"gian": BUFFER}]}, "Router has no field 'gian'"),
        (MATMUL, {"matrix": [{}] * 7}, "room for 6 items, not 7"),
        (NORM, {"width": BUFFER}, "a pointer takes a buffer"),
        (NORM, {"x": 4096}, "a pointer takes a buffer"),
        (NORM, {"width": 1 << 31}, "cannot hold"),
    ],
)
def test_what_does_not_fit_the_struct_raises(kind, values, message):
    with pytest.raises(TypeError, match=message):
        Op(kind, values)


def test_the_back_end_supplies_only_what_the_op_names():
    args = Op(SAMPLE, {"logits": BUFFER, "token_sets": Runtime.TOKEN_SETS}).bind(lambda _: 256, lambda _: 512)
    assert (args.logits, args.token_sets, args.bias) == (256, 512, None)


def test_each_layer_but_a_stages_last_predicts_the_next(tiny_gguf):
    def predicts(program, wanted=True):
        ops = program.pass_ops(Pass.STEP, wanted)
        return ["predictions" in op.values for op in ops if op.type is EXPERTS]

    program, _ = trace_model(GgufFile(tiny_gguf("qwen3moe")), Limits(8, 64, 1, 1))
    first, last = stage_program(program, range(2)), stage_program(program, range(2, 3))
    assert [predicts(each) for each in (program, first, last)] == [[1, 1, 0], [1, 0], [0]]
    assert not any(predicts(program, wanted=False))
    weights = [each.sizes[Region.WEIGHTS] for each in (program, first, last)]
    assert weights[0] == weights[1] + weights[2]  # no stage holds another's router


def test_a_weight_type_that_the_kernels_lack_stops_the_process():
    code = "from strata.kernels import native; native.host().tile_matrix(4321, None, 0, 0, None)"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert done.returncode and "no weight type 4321" in done.stderr
