"""The CUDA modules of one model, each narrowed to that model's shapes and formats."""

from concurrent.futures import ThreadPoolExecutor

from strata.kernels.codebooks import codebooks
from strata.kernels.cuda.compiler import compile_module
from strata.kernels.formats import FORMATS_BY_ID, Format
from strata.kernels.program import Program

Defines = dict[str, object]


def compile_modules(program: Program, architecture: int) -> dict[str, bytes]:
    """A module is named by its file, and after a colon by its variant."""
    defines = _matrix_modules(program)
    defines |= {name: {"EXPERTS": program.experts.experts} for name in ("trunk", "experts")}
    for op in program.ops:
        values = op.values
        if op.name == "attention":
            defines["attention"] = {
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
            defines["mixers"] = {"DELTA_DIM": values["dim"]}
        elif op.name in ("activate", "streams"):
            defines.setdefault("mixers", {"DELTA_DIM": 32})
    with ThreadPoolExecutor() as pool:
        cubins = pool.map(
            lambda name: compile_module(name.partition(":")[0], architecture, defines[name]), defines
        )
        return dict(zip(defines, cubins, strict=True))


def _matrix_modules(program: Program) -> dict[str, Defines]:
    trunk = {matrix["type"] for op in program.ops if op.name == "matmul" for matrix in op.values["matrix"]}
    modules = {
        "trunk_matmul:lone": (trunk, "LONE"),
        "trunk_matmul:narrow": (trunk, "NARROW"),
        "matmul": ({kind.id for shape in program.experts.shapes for kind in (shape.gate_up, shape.down)}, ""),
        "embed": ({op.values["type"] for op in program.ops if op.name == "embed"}, ""),
        **{f"trunk_matmul:wide{kind}": ({kind}, "WIDE") for kind in trunk},
    }
    return {
        name: format_defines([FORMATS_BY_ID[kind] for kind in sorted(types)])
        | ({"KIND": kind} if kind else {})
        for name, (types, kind) in modules.items()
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
