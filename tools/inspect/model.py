"""Shows what is in a model file, and what its tokenizer makes of a text."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from strata.kernels.quant.formats import FORMATS
from strata.model.gguf.reader import NGRAM_TABLE, GgufFile, Tensor
from strata.model.sources.resolve import resolve
from strata.model.text.tokenizer import Tokenizer
from strata.pipeline.display import progress_bars

_LONGEST_VALUE = 60
_UNWRAPPED_WIDTH = 200


def show_model(source: str) -> None:
    file = _open(source)
    tensors = list(file.tensors.values())
    experts = [tensor for tensor in tensors if "_exps." in tensor.name]
    trunk = [tensor for tensor in tensors if "_exps." not in tensor.name and tensor.name != NGRAM_TABLE]
    summary = [("file", str(path)) for path in file.paths] + [("architecture", _shown(file.architecture))]
    summary += [("weights", _amount(tensors)), ("experts", _amount(experts)), ("trunk", _amount(trunk))]
    if table := file.tensors.get(NGRAM_TABLE):
        summary.append(("n-gram table, which stays on disk", _amount([table])))
    if unsupported := sorted(
        {tensor.type_name for tensor in tensors} - {*FORMATS, "I32"}
    ):  # I32 tables route
        summary.append(("unsupported types", ", ".join(unsupported)))
    metadata = [(_shown(key), _shown(value)) for key, value in file.metadata.items()]

    console = _console()
    for name, value in summary:
        console.print(f"{name}: {value}", soft_wrap=True)
    console.print("", _table(("Key", "Value"), metadata))
    console.print("", _table(("Tensor", "Shape", "Types", "Size"), _tensor_rows(tensors)))


def show_tokens(source: str, text: str, chat: bool) -> None:
    tokenizer = Tokenizer(_open(source))
    ids = tokenizer.encode_chat([{"role": "user", "content": text}]) if chat else tokenizer.encode(text)
    rows = [
        (str(position), str(token), repr(tokenizer.piece(token)), "control" * tokenizer.is_control(token))
        for position, token in enumerate(ids)
    ]
    console = _console()
    console.print(_table(("Position", "Id", "Piece", "Kind"), rows))
    console.print(f"{len(ids)} tokens: {ids}", soft_wrap=True)


def _open(source: str) -> GgufFile:
    with progress_bars() as progress:
        return GgufFile(resolve(source, progress))


def _console() -> Console:
    # Names and text come from files and users, so nothing in them may be read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    return console


def _table(headers: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _tensor_rows(tensors: list[Tensor]) -> Iterable[tuple[str, ...]]:
    """One row for each tensor, or for its namesakes in all layers."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[re.sub(r"^blk\.\d+\.", "blk.*.", tensor.name), tensor.shape].append(tensor)
    for (name, shape), group in groups.items():
        counts = Counter(tensor.type_name for tensor in group)
        types = ", ".join(f"{count} {kind}" if len(group) > 1 else kind for kind, count in counts.items())
        yield _shown(name), " x ".join(map(str, shape)), types, decimal(sum(t.nbytes for t in group))


def _amount(tensors: list[Tensor]) -> str:
    weights, size = sum(math.prod(t.shape) for t in tensors), sum(t.nbytes for t in tensors)
    return f"{weights:,} in {decimal(size)}" + (f", {8 * size / weights:.2f} bits each" if weights else "")


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, list) and len(value) > 8:
        return f"{len(value):,} items"
    text = str(value)
    shortened = text[:_LONGEST_VALUE] if text.isprintable() else repr(text[:_LONGEST_VALUE])
    return shortened if len(text) <= _LONGEST_VALUE else f"{shortened}... ({len(text):,} characters)"
