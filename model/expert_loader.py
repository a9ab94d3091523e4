"""Describes where a model's experts lie in its files, for the native reader."""

from collections.abc import Iterator
from pathlib import Path

from strata.kernels import abi
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.offload.expert_files import ExpertFiles, OpenFile
from strata.model.weights import ExpertRange, ExpertSource, Weights

# An expert is read in parts of about this size. Then even a single miss keeps the drive's queue filled, and
# several threads share its tiling.
_PART_BYTES = 256 << 10
_STRIP_ROWS = 32  # gate and up alternate in a blob by so many rows


def open_file(weights: Weights, path: Path) -> OpenFile:
    file = weights.file.files[path]
    return OpenFile(str(path), file.descriptor, file.status)


def open_expert_files(
    weights: Weights, layout: ExpertLayout, first_layer: int = 0, avoids_page_cache: bool = False
) -> ExpertFiles:
    """`layout` has the model's layers from `first_layer` on."""
    paths: list[Path] = []
    sources = weights.expert_sources[first_layer:]
    parts = [
        list(_parts(source, shape, paths)) for source, shape in zip(sources, layout.shapes, strict=False)
    ]
    return ExpertFiles(layout, [open_file(weights, path) for path in paths], parts, avoids_page_cache)


def _parts(source: ExpertSource, shape: ExpertShape, paths: list[Path]) -> Iterator[abi.BlobPart]:
    """Adds the files that it meets to `paths`."""

    def cut(
        whole: ExpertRange, strips: int, offset: int, stride: int, **tiling: int
    ) -> Iterator[abi.BlobPart]:
        if whole.tensor.path not in paths:
            paths.append(whole.tensor.path)
        strip_bytes = whole.size // strips
        count = min(strips, -(-whole.size // _PART_BYTES))
        for index in range(count):
            first, end = strips * index // count, strips * (index + 1) // count
            yield abi.BlobPart(
                file=paths.index(whole.tensor.path),
                file_offset=whole.tensor.offset + whole.start + first * strip_bytes,
                expert_stride=whole.stride,
                blob_offset=offset + first * stride,
                strip_stride=stride,
                strip_bytes=strip_bytes,
                strips=end - first,
                **tiling,
            )

    def matrix(
        whole: ExpertRange, rows: int, columns: int, offset: int, stride: int
    ) -> Iterator[abi.BlobPart]:
        tiling = {"type": whole.tensor.format.id, "rows": _STRIP_ROWS, "columns": columns}
        return cut(whole, rows // _STRIP_ROWS, offset, stride, **tiling)

    gate, up, down = source.matrices
    gate_strip, up_strip = (each.size // shape.width * _STRIP_ROWS for each in (gate, up))
    yield from matrix(gate, shape.width, shape.hidden, 0, gate_strip + up_strip)
    yield from matrix(up, shape.width, shape.hidden, gate_strip, gate_strip + up_strip)
    yield from matrix(
        down, shape.hidden, shape.width, shape.down_offset, down.size // shape.hidden * _STRIP_ROWS
    )
    for whole, offset in source.floats:
        yield from cut(whole, 1, offset, 0, type=abi.NOT_TILED)
