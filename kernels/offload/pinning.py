"""The RAM that one process pins for its device, within what the driver and the user allow."""

import contextlib
from collections.abc import Callable, Iterator

from strata.shm import segment, wsl
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes
from strata.shm.sizes import size

_PAGE_BYTES = 4096
_SHRINK = 0.75  # after a refusal; what this leaves unused is room for the driver's own needs


class PinnedMemory:
    """The default callbacks are those of a `cpu` device, which needs no pinning but keeps to the quota."""

    def __init__(
        self,
        register: Callable[[Bytes], str | None] = lambda _: None,
        unregister: Callable[[Bytes], None] = lambda _: None,
    ) -> None:
        """`register` returns the driver's reason if it refuses."""
        self.quota: int | None = None  # `require` may exceed it
        self.refusal: str | None = None  # the driver's latest
        self._register, self._unregister = register, unregister
        self._pinned: list[Bytes] = []

    def try_pin(self, memory: Bytes) -> bool:
        return memory.nbytes <= self._room(memory.nbytes) and self._pin(memory)

    def require(self, memory: Bytes) -> None:
        """For RAM without which the device cannot work."""
        if not self._pin(memory):
            raise StrataError(
                f"cannot pin {size(memory.nbytes)} of RAM, without which the GPU cannot work "
                f"({self.refusal}); {advice()}, use a smaller prefill.chunk, "
                "or use the CPU alone with --set device=[]"
            )

    def pin_start(self, memory: Bytes, least: int) -> int:
        """Pins as much of the memory's start as it can, and returns that size.

        It is one range, since a GPU under WSL2 sees each range at an unrelated address.
        """
        tried = self._room(memory.nbytes)
        while (tried := tried // _PAGE_BYTES * _PAGE_BYTES) > least:
            if self._pin(memory[:tried]):
                return tried
            tried = int(tried * _SHRINK)
        self.require(memory[:least])
        return least

    @contextlib.contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Keeps so much from those who pin inside the block."""
        self.require(placeholder := segment.private(size))
        try:
            yield
        finally:
            self._pinned = [memory for memory in self._pinned if memory is not placeholder]
            self._unregister(placeholder)

    def release(self) -> None:
        while self._pinned:
            self._unregister(self._pinned.pop())

    def _room(self, wanted: int) -> int:
        if self.quota is None:
            return wanted
        return min(wanted, self.quota - sum(memory.nbytes for memory in self._pinned))

    def _pin(self, memory: Bytes) -> bool:
        if refusal := self._register(memory):
            self.refusal = refusal
            return False
        self._pinned.append(memory)
        return True


def advice() -> str:
    """What a user can do when the driver refuses to pin."""
    if wsl.is_wsl():
        return "Windows limits what WSL2 can pin: close other GPU programs, raise `memory` in .wslconfig"
    return "free some RAM"
