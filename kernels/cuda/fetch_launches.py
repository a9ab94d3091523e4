"""The launches that copy experts to the GPU; fetch.cu has the kernels."""

from collections.abc import Callable

from strata.kernels import abi
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module

FETCH_MODULE = module("fetch")
_BLOCKS, _THREADS = 16, 128  # enough reads in flight to fill the link; more would only delay the doorbells


def launch_with_fetches(cuda: Launcher, args: abi.ExpertsArgs, launch_items: Callable[[], None]) -> None:
    """Brings the layer's experts, calls `launch_items` for them, and starts the next layer's prefetches."""
    cuda.join()
    cuda.main.launch(FETCH_MODULE, "fetch_experts", _BLOCKS, _THREADS, args, False)
    cuda.fork().launch(FETCH_MODULE, "fetch_experts", _BLOCKS, _THREADS, args, True)
    launch_items()
