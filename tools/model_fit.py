"""Which of a source's models fit in this machine's RAM, as far as their sizes tell."""

from strata.model.sources import resolve as source
from strata.model.sources.variants import ModelVariant
from strata.shm.errors import InputError
from strata.shm.sizes import size

_TIGHT = 0.9  # of the RAM; the processes, the prefix cache and perhaps the KV need some too


def describe_fit(model: str, available_bytes: int) -> tuple[list[str], bool]:
    """A line for each model that the source could mean, and whether it means just one, which fits.

    No weights are downloaded.
    """
    try:
        variants = sorted(source.variants(model), key=lambda variant: variant.loaded_bytes)
    except InputError as error:
        return [f"cannot tell whether the model fits: {error}"], False
    lines = [_line(variant, available_bytes) for variant in variants]
    if len(variants) > 1:
        lines.append("choose one: in model.source, put its type or file name after a colon")
    return lines, len(variants) == 1 and variants[0].loaded_bytes <= available_bytes


def _line(variant: ModelVariant, available_bytes: int) -> str:
    if variant.loaded_bytes > available_bytes:
        verdict = "does not fit"
    else:
        verdict = "barely fits" if variant.loaded_bytes > _TIGHT * available_bytes else "fits"
    line = f"{variant.name} {verdict}: {size(variant.loaded_bytes)} of weights to load"
    if variant.table_bytes:
        line += f", and an n-gram table of {size(variant.table_bytes)} that stays on disk"
    return line
