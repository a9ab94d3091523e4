"""The CUDA modules of one model, each narrowed to that model's shapes and formats."""

from concurrent.futures import ThreadPoolExecutor

from strata.kernels.codebooks import codebooks
from strata.kernels.cuda.compiler import compile_module
from strata.kernels.formats import FORMATS_BY_ID, Format
from strata.kernels.program import Program


def compile_modules(program: Program, architecture: int) -> dict[str, bytes]:
    defines: dict[str, dict[str, object]] = {
        name: {"EXPERTS": program.experts.experts} for name in ("trunk", "experts")
    }
    types = {kind.id for shape in program.experts.shapes for kind in (shape.gate_up, shape.down)}
    for op in program.ops:
        values = op.values
        if op.name == "embed":
            types.add(values["type"])
        elif op.name == "matmul":
            types.update(matrix["type"] for matrix in values["matrix"])
        elif op.name == "attention":
            group = values["heads"] // values["kv_heads"]
            defines["attention"] = {
                "HEAD_DIM": values["head_dim"],
                "GROUP": group,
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
    defines["matmul"] = format_defines([FORMATS_BY_ID[kind] for kind in sorted(types)])
    with ThreadPoolExecutor() as pool:
        cubins = pool.map(lambda name: compile_module(name, architecture, defines[name]), defines)
        return dict(zip(defines, cubins, strict=True))


def format_defines(formats: list[Format]) -> dict[str, object]:
    """What matmul.cu needs to know of its formats."""
    books = []
    for kind in formats:
        if book := codebooks().get(kind):
            numbers = [*book.levels.view("u4"), *(book.entries.tolist() or [0])]  # C++ has no empty arrays
            books.append(f"CODEBOOK({kind.name}, {', '.join(f'{number}u' for number in numbers)})")
    return {"EACH_FORMAT(X)": " ".join(f"X({kind.name})" for kind in formats), "CODEBOOKS": " ".join(books)}
