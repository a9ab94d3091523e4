"""The CUDA modules of one model, each narrowed to that model's shapes and formats."""

from concurrent.futures import ThreadPoolExecutor

from strata.kernels.abi import ROW_THREADS
from strata.kernels.cuda.compiler import compile_module
from strata.kernels.cuda.sizing import (
    GEMV_ROW_COUNTS,
    ceil,
    gate_up_block,
    prompt_attention_bytes,
)
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.graph.program import Program
from strata.kernels.quant.codebooks import codebooks
from strata.kernels.quant.formats import BF16, FORMATS_BY_ID, Format

Defines = dict[str, object]


def compile_modules(program: Program, architecture: int) -> dict[str, bytes]:
    defines = _trunk_matrix_modules(program) | expert_modules(program.experts)
    defines["trunk"] = {"EXPERTS": program.experts.experts}
    mixers: Defines = {"DELTA_DIM": 32, "STREAM_PARTS": 1}
    for op in program.ops:
        values = op.values
        if op.name == "attention":
            _, staged = prompt_attention_bytes(
                values["head_dim"], values["int8"], values["budget"], architecture
            )
            defines["attention"] = {
                "STAGED": int(staged),
                "HEAD_DIM": values["head_dim"],
                "GROUP": values["heads"] // values["kv_heads"],
                "KV_HEADS": values["kv_heads"],
                "INT8": int(values["int8"]),
                "BUDGET": values["budget"],
                "RESIDENT": int(bool(values["resident"])),
            }
        elif op.name == "index":
            defines["indexer"] = {"DIM": values["dim"], "HEADS": values["heads"]}
        elif op.name == "delta":
            mixers["DELTA_DIM"] = values["dim"]
        elif op.name == "streams":
            mixers["STREAM_PARTS"] = ceil(values["width"], 4 * ROW_THREADS)
    if any(op.name in ("activate", "streams") for op in program.ops):
        defines["mixers"] = mixers
    return compile_all(defines, architecture)


def expert_modules(layout: ExpertLayout) -> dict[str, Defines]:
    modules: dict[str, Defines] = {"experts": {"EXPERTS": layout.experts}}
    for shape in layout.shapes:
        for kind in {shape.gate_up, shape.down}:
            if (name := f"expert_matmul:{kind.name}") not in modules:
                modules[name] = expert_defines(kind, shape.hidden)
    return modules


def expert_defines(kind: Format, hidden: int) -> Defines:
    return format_defines([kind]) | {"FORMAT": kind.name, "GATE_UP_THREADS": gate_up_block(hidden).threads}


def compile_all(defines: dict[str, Defines], architecture: int) -> dict[str, bytes]:
    """A module is named by its file, and after a colon by its variant."""
    with ThreadPoolExecutor() as pool:
        cubins = pool.map(
            lambda name: compile_module(name.partition(":")[0], architecture, defines[name]), defines
        )
        return dict(zip(defines, cubins, strict=True))


def _trunk_matrix_modules(program: Program) -> dict[str, Defines]:
    trunk = {matrix["type"] for op in program.ops if op.name == "matmul" for matrix in op.values["matrix"]}
    modules: dict[str, tuple[set[int], Defines]] = {
        **{
            f"trunk_matmul:gemv{rows}": (trunk, {"KIND": "GEMV", "ROWS": rows})
            for rows in GEMV_ROW_COUNTS[::-1]
        },
        "trunk_matmul:gemv0": (trunk & {BF16.id}, {"KIND": "GEMV", "ROWS": 0}),
        "trunk_matmul:gemm_small": (trunk - {BF16.id}, {"KIND": "GEMM_SMALL"}),
        **{f"trunk_matmul:gemm{kind}": ({kind}, {"KIND": "GEMM"}) for kind in trunk},
        "embed": ({op.values["type"] for op in program.ops if op.name == "embed"}, {}),
    }
    return {
        name: format_defines([FORMATS_BY_ID[kind] for kind in sorted(types)]) | defines
        for name, (types, defines) in modules.items()
        if types
    }


def format_defines(formats: list[Format]) -> Defines:
    """What tile_product.cuh needs to know of its formats."""
    books = []
    for kind in formats:
        if book := codebooks().get(kind):
            numbers = [*book.levels.view("u4"), *(book.entries.tolist() or [0])]  # C++ has no empty arrays
            books.append(f"CODEBOOK({kind.name}, {', '.join(f'{number}u' for number in numbers)})")
    return {"EACH_FORMAT(X)": " ".join(f"X({kind.name})" for kind in formats), "CODEBOOKS": " ".join(books)}
