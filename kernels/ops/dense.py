"""The ops that every model has: embeddings, norms and the products with the trunk's matrices."""

import dataclasses

from strata.kernels import abi
from strata.kernels.cuda.gate_launches import fits_shared, launch_with_routers
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.matmul_launches import launch_matmul, matmul_modules
from strata.kernels.cuda.modules import Module, module, trunk_module
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.ngram_table import NgramTable
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.activations import quantize
from strata.kernels.quant import reference as quant_reference
from strata.kernels.quant.formats import FORMATS_BY_ID


def embed(ops: Trace, table: Matrix, width: int, scale: float = 1.0) -> Rows:
    """An embedding is one row of the table, or several in a row."""
    out, shape = ops.rows(width), {"type": table.format.id, "width": width, "columns": table.columns}
    ops.add(EMBED, table=table.tiles, out=out.values, scale=scale, **shape)
    return out


def embed_ngrams(ops: Trace, table: NgramTable) -> Operand:
    """The host gathers each row's entries from the table, just before the step."""
    out, ops.ngrams = ops.rows(table.width), table
    shape = {"type": table.format.id, "width": out.width, "columns": table.source.columns}
    ops.add(EMBED, table=Runtime.NGRAM_TILES, out=out.values, by_row=True, scale=1.0, **shape)
    return quantize(ops, out)


def norm(ops: Trace, x: Rows, gain: Buffer, outputs_only: bool = False) -> Operand:
    """RMS norm. With `outputs_only`, of just the rows that get logits."""
    out = dataclasses.replace(ops.operand(x.width, outputs_only), normed=True)
    ops.add(
        NORM,
        x=x.values,
        gain=gain,
        values=out.values,
        blocks=out.blocks,
        width=x.width,
        outputs_only=outputs_only,
        epsilon=ops.epsilon,
    )
    return out


def add_norm(ops: Trace, x: Rows, added: Rows, gain: Buffer, scale: Buffer | None = None) -> None:
    """x = (x + the RMS norm of `added`) * scale. An Operand's quantized form is not updated."""
    buffers = {"x": added.values, "gain": gain, "values": x.values, "scale": scale}
    ops.add(NORM, **buffers, width=x.width, accumulate=True, epsilon=ops.epsilon)


def matmul(ops: Trace, operand: Operand, *matrices: Matrix, scale: float = 1.0) -> list[Rows]:
    """The products with up to MAX_MATRICES matrices. Narrower ones take each stream as a row of its own."""
    streams = operand.width // matrices[0].columns
    outs = [ops.rows(streams * matrix.rows, operand.outputs_only) for matrix in matrices]
    _multiply(ops, operand, list(zip(matrices, outs, strict=True)), scale, accumulate=False)
    return outs


def head_matmul(ops: Trace, operand: Operand, matrix: Matrix) -> Rows:
    """Each head of the operand times its own matrix. Those are stacked, and each is whole tiles high."""
    out, head_rows = ops.rows(matrix.rows), matrix.rows // (operand.width // matrix.columns)
    assert head_rows % abi.TILE_ROWS == 0
    _multiply(ops, operand, [(matrix, out)], 1.0, accumulate=False, head_rows=head_rows)
    return out


def add_matmul(ops: Trace, x: Rows, operand: Operand, matrix: Matrix, scale: float = 1.0) -> None:
    """x += scale * the product."""
    _multiply(ops, operand, [(matrix, x)], scale, accumulate=True)


def _multiply(
    ops: Trace,
    operand: Operand,
    products: list[tuple[Matrix, Rows]],
    scale: float,
    accumulate: bool,
    head_rows: int = 0,
) -> None:
    matrices = [matrix.fields(operand, out) for matrix, out in products]
    ops.add(
        MATMUL,
        matrix=matrices,
        matrices=len(matrices),
        columns=products[0][0].columns,
        streams=1 if head_rows else operand.width // products[0][0].columns,
        head_rows=head_rows,
        outputs_only=operand.outputs_only,
        accumulate=accumulate,
        scale=scale,
    )


def _embed_module(args: abi.EmbedArgs) -> Module:
    return module("embed", (FORMATS_BY_ID[args.type],))


def _launch_norm(cuda: Launcher, args: abi.NormArgs) -> None:
    if launch_with_routers(cuda, args):
        return
    copies_gain = cuda.small and fits_shared(cuda, args.width)
    sizes, shared_bytes = (cuda.rows_of(args), abi.ROW_THREADS), 4 * args.width * copies_gain
    cuda.launch(trunk_module(cuda.target), "norm_rows", *sizes, args, copies_gain, shared_bytes=shared_bytes)


EMBED = OpType(
    name="embed",
    args=abi.EmbedArgs,
    modules=lambda args, target: [_embed_module(args)],
    launch=lambda cuda, args: cuda.launch(_embed_module(args), "embed", cuda.rows, 512, args),
    reference=reference.embed,
)
NORM = OpType(
    name="norm",
    args=abi.NormArgs,
    modules=lambda args, target: [trunk_module(target)],
    launch=_launch_norm,
    reference=reference.norm,
)
MATMUL = OpType(
    name="matmul",
    args=abi.MatmulArgs,
    modules=matmul_modules,
    launch=launch_matmul,
    reference=quant_reference.matmul,
)
