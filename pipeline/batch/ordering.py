"""Brings rows with a common prefix together, so that the prefix cache still holds it when they run."""

from collections.abc import Iterable, Iterator

import msgspec

from strata.pipeline.batch.rows import Row

WINDOW_ROWS = 4096
_WINDOW_BYTES = 16 << 20
_BLOCK_BYTES = 64  # a shorter prefix is not worth a change of order


def by_prefix(rows: Iterable[Row]) -> Iterator[Row]:
    """Rows that share nothing keep their order, and no row leaves its window."""
    window: list[tuple[list[int], Row]] = []
    tree: dict[tuple[int, bytes], int] = {}  # numbers the nodes of a prefix tree as they first appear
    size = 0
    for row in rows:
        text, path = _prompt_bytes(row), [0]
        for start in range(0, len(text), _BLOCK_BYTES):
            path.append(tree.setdefault((path[-1], text[start : start + _BLOCK_BYTES]), len(tree) + 1))
        window.append((path, row))
        size += len(text)
        if len(window) >= WINDOW_ROWS or size >= _WINDOW_BYTES:
            yield from _in_tree_order(window)
            window, tree, size = [], {}, 0
    yield from _in_tree_order(window)


def _in_tree_order(window: list[tuple[list[int], Row]]) -> Iterator[Row]:
    return (row for _, row in sorted(window, key=lambda item: item[0]))


def _prompt_bytes(row: Row) -> bytes:
    """The prompt first, in about the order in which the model reads it, and then whatever else takes room."""
    values = row.options
    prompt = row.prompt if row.url is None else [values.get(key) for key in ("tools", "messages", "prompt")]
    return msgspec.json.encode([prompt, values])
