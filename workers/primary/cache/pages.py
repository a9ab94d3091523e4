"""The KV pages, which are also the prefix cache.

A page that no request uses is idle. It stays on the device until its room is needed, lives on as a copy in
RAM, and is forgotten when the RAM budget is spent.

Only the reserved pages are open at first. More are opened when running requests need them, at the expense of
the expert cache, and they are closed again once they have been idle for a while.
"""

import bisect
from collections import OrderedDict

import numpy as np

from strata.kernels.abi import PAGE
from strata.shm.segment import Bytes
from strata.workers.primary.cache.page_tree import Page
from strata.workers.runner import Storage

# Idle pages are closed once a smaller expert cache has cost about as much as getting them back would.
_STEPS_UNTIL_OFFLOADED, _STEPS_UNTIL_FORGOTTEN = 128, 4096
_CLOSED_PER_STEP = 4  # each may need a copy, which holds up the step


class PageStore:
    def __init__(
        self, storage: Storage, offloaded_bytes: int, reserved: int | None = None, keeps_unshared: bool = True
    ) -> None:
        """Without `keeps_unshared`, only pages that a second request has found are copied to RAM."""
        self._storage, self._keeps_unshared = storage, keeps_unshared
        self._root = Page(None)
        self._total = storage.program.limits.pages
        self.open_pages = self.reserved = min(
            reserved or self._total, self._total
        )  # those with the highest physical numbers
        self._free = list(range(self._total - self.open_pages, self._total))  # sorted
        self._owners: dict[int, Page] = {}  # by physical number
        self._steps = 0
        self._unmade_buffers = offloaded_bytes // storage.program.page_bytes  # for copies in RAM
        self._spare_buffers: list[Bytes] = []
        # Idle pages, the least recently used first. A plain dict gets slow when its front is deleted.
        self._on_device: OrderedDict[Page, None] = OrderedDict()
        self._offloaded: OrderedDict[Page, None] = OrderedDict()
        self._not_offloaded: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        """The pages that no running request uses."""
        return len(self._free) + len(self._on_device) + self._total - self.open_pages

    @property
    def can_offload_ahead(self) -> bool:
        return self._keeps_unshared and bool(self._not_offloaded) and self._has_buffer

    def offload_ahead(self) -> None:
        """Copies one page to RAM while the engine is idle, so that no prompt has to wait for that."""
        self._offload(next(iter(self._not_offloaded)))

    def cached_length(self, tokens: list[int], reusable: int) -> int:
        """How many of the first `reusable` tokens `open` would find."""
        return self._root.match(tokens, reusable)[2]

    def open(self, tokens: list[int], reusable: int) -> tuple[list[Page], int] | None:
        """Pages for the tokens, and how many of the first `reusable` they hold. None if too few are free."""
        pages = self._root.match(tokens, reusable)[0]
        if -(-len(tokens) // PAGE) - sum(page.users > 0 for page in pages) > self.available:
            return None
        for page in pages:  # all of them first, so that restoring one cannot evict another
            self._use(page)
            page.is_shared = True
        for page in pages:
            self._restore(page)
        parent, held = pages[-1] if pages else self._root, len(pages) * PAGE
        source, shared = parent.closest_child(tuple(tokens[held : min(held + PAGE, reusable)]))
        if source:
            pages.append(self._copy_of(source))
            pages[-1].attach(parent, tuple(tokens[held : held + shared]))
        while len(pages) * PAGE < len(tokens):
            pages.append(self.take())
        return pages, held + shared

    def take(self) -> Page:
        """An empty page. One must be available."""
        self._place(page := Page(None, users=1))
        return page

    def publish(self, pages: list[Page], tokens: list[int], start: int, end: int) -> bool:
        """Lets other requests find the positions from start to end.

        A full page that the tree has already is replaced by that one. Returns whether this happened.
        """
        replaced = False
        for index in range(start // PAGE, -(-end // PAGE)):
            page, parent = pages[index], pages[index - 1] if index else self._root
            held = tuple(tokens[index * PAGE : min(end, (index + 1) * PAGE)])
            page.detach()
            twin, shared = parent.closest_child(held)
            if twin and shared == PAGE:
                self._replace(page, twin)
                pages[index], replaced = twin, True
            else:
                page.attach(parent, held)
        return replaced

    def close(self, pages: list[Page]) -> None:
        for page in reversed(pages):  # so that a conversation's end is evicted before its start
            if len(page.tokens) == PAGE or self._is_unique(page):
                self._release(page)
            else:
                assert page.physical is not None
                page.detach()
                bisect.insort(self._free, page.physical)

    def shrink(self) -> list[Page]:
        """Closes pages that are no longer needed, and returns those that it moved.

        Call it after each step while more than the reserved pages are open.
        """
        moved: list[Page] = []
        self._steps += 1
        for _ in range(_CLOSED_PER_STEP):
            if self.open_pages == self.reserved or not (self._free or self._evict_stale()):
                break
            lowest = self._total - self.open_pages
            if self._free[0] == lowest:
                del self._free[0]
            else:
                moved.append(page := self._owners[lowest])
                self._storage.copy_page(self._place(page), lowest)
            self._owners.pop(lowest, None)
            self._resize(self.open_pages - 1)
        return moved

    @property
    def _has_buffer(self) -> bool:
        return bool(self._spare_buffers or self._unmade_buffers)

    def _evict_stale(self) -> bool:
        """Frees the page that has been idle longest, if that is long enough."""
        if (page := next(iter(self._on_device), None)) is None:
            return False
        oldest_copy = next(iter(self._offloaded), page)
        is_kept = page.offloaded is not None or self._has_buffer or oldest_copy.idle_since < page.idle_since
        is_lost = self._keeps_unshared and not is_kept
        if self._steps - page.idle_since < (_STEPS_UNTIL_FORGOTTEN if is_lost else _STEPS_UNTIL_OFFLOADED):
            return False
        while not self._free:
            self._evict(page)
        return True

    def _resize(self, pages: int) -> None:
        self.open_pages = pages
        self._storage.resize_kv(pages)

    def _is_unique(self, page: Page) -> bool:
        """Whether a page that is not full holds anything that its siblings lack."""
        if (parent := page.parent) is None:
            return False
        page.detach()
        is_unique = parent.closest_child(page.tokens)[1] < len(page.tokens)
        page.attach(parent, page.tokens)
        return is_unique

    def _replace(self, page: Page, twin: Page) -> None:
        assert page.physical is not None
        self._use(twin)
        if twin.physical is None:
            twin.physical, self._owners[page.physical] = page.physical, twin
        else:
            bisect.insort(self._free, page.physical)

    def _use(self, page: Page) -> None:
        page.users += 1
        self._unlist(page)

    def _release(self, page: Page) -> None:
        page.users -= 1
        if page.users == 0:
            page.idle_since = self._steps
            (self._not_offloaded if page.offloaded is None else self._offloaded)[page] = None
            if page.physical is not None:
                self._on_device[page] = None

    def _unlist(self, page: Page) -> None:
        for pages in (self._on_device, self._offloaded, self._not_offloaded):
            pages.pop(page, None)

    def _restore(self, page: Page) -> None:
        if page.physical is None and page.offloaded is not None:
            self._storage.write_page(self._place(page), page.offloaded)

    def _copy_of(self, source: Page) -> Page:
        page = Page(None, users=1)
        if (origin := source.physical) is not None:
            if (physical := self._place(page)) != origin:  # it may evict the source, but leaves its bytes
                self._storage.copy_page(physical, origin)
        else:
            assert source.offloaded is not None
            self._use(source)
            self._storage.write_page(self._place(page), source.offloaded)
            self._release(source)
        return page

    def _place(self, page: Page) -> int:
        """Gives it a physical page. Idle pages make way before experts do."""
        while self._on_device and not self._free:
            self._evict(next(iter(self._on_device)))
        if not self._free:
            self._resize(self.open_pages + 1)
        page.physical = physical = self._free.pop() if self._free else self._total - self.open_pages
        self._owners[physical] = page
        return physical

    def _evict(self, page: Page) -> None:
        """Takes one step towards freeing an idle page's room on the device."""
        assert page.physical is not None
        if page.offloaded is not None:
            bisect.insort(self._free, page.physical)
            page.physical = None
            del self._on_device[page]
        elif not (self._keeps_unshared or page.is_shared):
            self._forget(page)
        elif self._has_buffer:
            self._offload(page)
        else:
            self._forget(next(iter(self._offloaded), page))

    def _offload(self, page: Page) -> None:
        assert page.physical is not None
        if not self._spare_buffers:  # buffers are reused, as touching fresh memory is slower than the copy
            self._spare_buffers.append(np.empty(self._storage.program.page_bytes, np.uint8))
            self._unmade_buffers -= 1
        page.offloaded = self._spare_buffers.pop()
        self._storage.read_page(page.physical, page.offloaded)
        self._offloaded[page] = self._not_offloaded.pop(page)

    def _forget(self, page: Page) -> None:
        """Its descendants go with it. They are idle too, since a request uses all of a page's ancestors."""
        page.detach()
        forgotten = [page]
        for each in forgotten:
            forgotten += each.children
            each.children = []
            self._unlist(each)
            if each.physical is not None:
                bisect.insort(self._free, each.physical)
            if each.offloaded is not None:
                self._spare_buffers.append(each.offloaded)
