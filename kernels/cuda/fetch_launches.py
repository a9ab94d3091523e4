"""The launches that copy experts to the GPU; fetch.cu has the kernels."""

from collections.abc import Callable

from strata.kernels import abi
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module

# Blocks and threads. A small batch has just enough reads in flight to come near the link's speed, since its
# doorbells queue behind them. A large one fills the link, from few blocks, as each displaces one of a matmul.
_SMALL_BATCH_GRID, _LARGE_BATCH_GRID = (16, 128), (8, 512)
_SMALL_BATCH_ROWS = 32
FETCH_MODULE = module("fetch", FETCH_THREADS=_LARGE_BATCH_GRID[1])


def launch_with_fetches(cuda: Launcher, args: abi.ExpertsArgs, launch_items: Callable[[], None]) -> None:
    """Brings the layer's experts, calls `launch_items` for each wave, and starts the prefetches."""
    count, early = cuda.waves.count, cuda.waves.buffers - 1
    grid = _SMALL_BATCH_GRID if cuda.rows <= _SMALL_BATCH_ROWS else _LARGE_BATCH_GRID
    cuda.join()
    cuda.main.launch(FETCH_MODULE, "fetch_experts", *grid, args, abi.BEFORE_WAVES, count)
    copied: dict[int, int] = {}  # by wave: the mark after its copies
    for wave in range(count):
        if cuda.waves.buffers:
            cuda.main.launch(FETCH_MODULE, "list_wave", 1, 1024, args, wave, count)
        cuda.fork().launch(FETCH_MODULE, "fetch_experts", *grid, args, wave, count)
        if cuda.waves.buffers and wave + early < count:
            copied[wave + early] = cuda.side.mark(wave)
        if wave in copied:
            cuda.main.follow_mark(copied[wave])
        launch_items()
