"""CUDA modules. Each is a .cu file with the defines that narrow it to certain shapes and formats."""

import functools
from dataclasses import dataclass

from strata.kernels.graph.program import Program
from strata.kernels.quant.codebooks import codebooks
from strata.kernels.quant.formats import Format


@dataclass(frozen=True)
class Module:
    """Ops that name the same file and defines share one compiled module."""

    file: str  # without .cu
    defines: tuple[tuple[str, int | str], ...] = ()


@dataclass(frozen=True, eq=False)
class Target:
    """A program, and the GPU that is to run it."""

    program: Program
    architecture: int  # 86 for sm_86
    processors: int

    def modules(self) -> list[Module]:
        """All that the program can launch, in a batch of any size."""
        found = {trunk_module(self): None}  # it also loads the batch
        for op in self.program.ops:
            args = op.bind(lambda buffer: 1, lambda value: None)  # no module depends on an address
            found |= dict.fromkeys(op.type.modules(args, self))
        return list(found)


def module(file: str, formats: tuple[Format, ...] = (), /, **defines: int | str) -> Module:
    """With `formats`, the module can read weights of those types."""
    own = ((name, int(value) if isinstance(value, bool) else value) for name, value in defines.items())
    return Module(file, (*_format_defines(formats), *own))


def trunk_module(target: Target) -> Module:
    return module("trunk", EXPERTS=target.program.experts.experts)


@functools.cache
def _format_defines(formats: tuple[Format, ...]) -> tuple[tuple[str, str], ...]:
    books = []
    for kind in formats:
        if book := codebooks().get(kind):
            numbers = [
                *book.levels.view("u4"),
                *(book.gpu_entries().tolist() or [0]),
            ]  # C++ has no empty arrays
            books.append(f"CODEBOOK({kind.name}, {', '.join(f'{number}u' for number in numbers)})")
    each = " ".join(f"X({kind.name})" for kind in formats)
    return (("EACH_FORMAT(X)", each), ("CODEBOOKS", " ".join(books))) if formats else ()
