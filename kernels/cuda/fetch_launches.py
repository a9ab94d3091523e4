"""The launches that copy experts to the GPU; fetch.cu has the kernels."""

from collections.abc import Callable

from strata.kernels import abi
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module

_BLOCKS, _THREADS = 16, 128  # enough reads in flight to fill the link; more would only delay the doorbells
FETCH_MODULE = module("fetch", FETCH_THREADS=_THREADS)


def launch_with_fetches(cuda: Launcher, args: abi.ExpertsArgs, launch_items: Callable[[], None]) -> None:
    """Brings the layer's experts, calls `launch_items` for each wave, and starts the prefetches."""
    count, early = cuda.waves.count, cuda.waves.buffers - 1
    cuda.join()
    cuda.main.launch(FETCH_MODULE, "fetch_experts", _BLOCKS, _THREADS, args, abi.BEFORE_WAVES, count)
    copied: dict[int, int] = {}  # by wave: the mark after its copies
    for wave in range(count):
        if cuda.waves.buffers:
            cuda.main.launch(FETCH_MODULE, "list_wave", 1, 1024, args, wave, count)
        cuda.fork().launch(FETCH_MODULE, "fetch_experts", _BLOCKS, _THREADS, args, wave, count)
        if cuda.waves.buffers and wave + early < count:
            copied[wave + early] = cuda.side.mark(wave)
        if wave in copied:
            cuda.main.follow_mark(copied[wave])
        launch_items()
