"""Which of a source's models fit in this machine's RAM, as far as their sizes tell."""

from strata.model.sources import resolve as source
from strata.model.sources.variants import Offer
from strata.shm.errors import InputError
from strata.shm.sizes import size

_TIGHT = 0.9  # of the RAM; the processes, the prefix cache and perhaps the KV need some too


def describe_fit(model: str, available_bytes: int) -> tuple[list[str], bool]:
    """A line for each model that the source could mean, and whether it means just one, which fits.

    No weights are downloaded.
    """
    try:
        offers = sorted(source.offers(model), key=lambda offer: offer.loaded_bytes)
    except InputError as error:
        return [f"cannot tell whether the model fits: {error}"], False
    lines = [_line(offer, available_bytes) for offer in offers]
    if len(offers) > 1:
        lines.append("choose one: in model.source, put its type or file name after a colon")
    return lines, len(offers) == 1 and offers[0].loaded_bytes <= available_bytes


def _line(offer: Offer, available_bytes: int) -> str:
    if offer.loaded_bytes > available_bytes:
        verdict = "does not fit"
    else:
        verdict = "barely fits" if offer.loaded_bytes > _TIGHT * available_bytes else "fits"
    line = f"{offer.name} {verdict}: {size(offer.loaded_bytes)} of weights to load"
    if offer.table_bytes:
        line += f", and an n-gram table of {size(offer.table_bytes)} that stays on disk"
    return line
