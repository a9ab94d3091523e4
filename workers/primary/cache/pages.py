"""The KV pages, which are also the prefix cache.

Pages form a tree: a page's state depends on its own tokens and on those of its ancestors, and on nothing
else. A page that no request uses stays on the device until its place is needed, lives on as a copy in
RAM, and is forgotten when the RAM budget is spent.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from strata.kernels.abi import PAGE
from strata.shm.segment import Bytes
from strata.workers.primary.pipeline_runner import Storage


@dataclass(eq=False)
class Page:
    place: int | None  # on the device
    offloaded: Bytes | None = None
    users: int = 0
    tokens: tuple[int, ...] = ()  # those whose state is final; a page is in the tree once it has any
    parent: "Page | None" = None
    children: dict[tuple[int, ...], "Page"] = field(default_factory=dict)  # full or unused ones, by tokens
    growing: dict["Page", None] = field(default_factory=dict)  # children that requests are still filling


class PageStore:
    def __init__(self, backend: Storage, offloaded_bytes: int) -> None:
        self._backend = backend
        self._page_bytes = backend.program.page_bytes
        self._unmade_buffers = offloaded_bytes // self._page_bytes
        self._spare_buffers: list[Bytes] = []
        self._root = Page(None)
        self._free = list(reversed(range(backend.program.limits.pages)))
        # Unused pages, the least recently used first: those on the device, those with a copy, those without.
        self._idle: dict[Page, None] = {}
        self._offloaded: dict[Page, None] = {}
        self._not_offloaded: dict[Page, None] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def can_offload_ahead(self) -> bool:
        return bool(self._not_offloaded and (self._spare_buffers or self._unmade_buffers))

    def offload_ahead(self) -> None:
        """Copies one page while there is time, so that no prompt waits for that."""
        self._offload(next(iter(self._not_offloaded)))

    def known(self, tokens: list[int], reusable: int) -> int:
        """How many of the first `reusable` tokens `open` would find."""
        pages = self._full_matches(tokens, reusable)
        return len(pages) * PAGE + self._partial_match(pages, tokens, reusable)[1]

    def open(self, tokens: list[int], reusable: int) -> tuple[list[Page], int] | None:
        """Pages for the tokens, and how many of the first `reusable` they hold. None if too few are free."""
        pages = self._full_matches(tokens, reusable)
        if -(-len(tokens) // PAGE) - sum(page.users > 0 for page in pages) > self.available:
            return None
        for page in pages:
            self._use(page)
        for page in pages:
            self._restore(page)
        held = len(pages) * PAGE
        source, shared = self._partial_match(pages, tokens, reusable)
        if source:
            pages.append(self._copy_of(source))
            pages[-1].tokens = tuple(tokens[held : held + shared])
        while len(pages) * PAGE < len(tokens):
            pages.append(self.take())
        return pages, held + shared

    def take(self) -> Page:
        """An empty page. One must be available."""
        return Page(self._take_place(), users=1)

    def commit(self, pages: list[Page], tokens: list[int], start: int, end: int) -> bool:
        """Marks positions start to end as final. Returns whether a page gave way to its twin in the tree."""
        replaced = False
        for index in range(start // PAGE, -(-end // PAGE)):
            page, parent = pages[index], pages[index - 1] if index else self._root
            page.tokens = tuple(tokens[index * PAGE : min(end, (index + 1) * PAGE)])
            parent.growing[page] = None
            if len(page.tokens) == PAGE:
                del parent.growing[page]
                pages[index] = self._publish(page, parent)
                replaced |= pages[index] is not page
        return replaced

    def close(self, pages: list[Page]) -> None:
        for index in reversed(range(len(pages))):  # so that a conversation loses its end first
            page, parent = pages[index], pages[index - 1] if index else self._root
            assert page.place is not None
            parent.growing.pop(page, None)
            if page.parent is None and (
                not page.tokens
                or _longest_match(parent.children.values(), page.tokens)[1] == len(page.tokens)
            ):
                self._free.append(page.place)
                continue
            if page.parent is None:
                self._publish(page, parent)
            self._release(page)

    def _full_matches(self, tokens: list[int], reusable: int) -> list[Page]:
        pages = [self._root]
        for start in range(0, reusable - PAGE + 1, PAGE):
            if (page := pages[-1].children.get(tuple(tokens[start : start + PAGE]))) is None:
                break
            pages.append(page)
        return pages[1:]

    def _partial_match(self, pages: list[Page], tokens: list[int], reusable: int) -> tuple[Page | None, int]:
        parent, held = pages[-1] if pages else self._root, len(pages) * PAGE
        return _longest_match([*parent.children.values(), *parent.growing], tokens[held:reusable][:PAGE])

    def _publish(self, page: Page, parent: Page) -> Page:
        twin = parent.children.setdefault(page.tokens, page)
        if twin is page:
            page.parent = parent
            return page
        assert page.place is not None
        self._use(twin)
        if twin.place is None:
            twin.place = page.place
        else:
            self._free.append(page.place)
        return twin

    def _use(self, page: Page) -> None:
        page.users += 1
        self._unlist(page)

    def _release(self, page: Page) -> None:
        page.users -= 1
        if page.users == 0:
            (self._not_offloaded if page.offloaded is None else self._offloaded)[page] = None
            if page.place is not None:
                self._idle[page] = None

    def _unlist(self, page: Page) -> None:
        for pages in (self._idle, self._offloaded, self._not_offloaded):
            pages.pop(page, None)

    def _restore(self, page: Page) -> None:
        if page.place is None and page.offloaded is not None:
            page.place = self._take_place()
            self._backend.write_page(page.place, page.offloaded)

    def _copy_of(self, source: Page) -> Page:
        if (origin := source.place) is not None:
            place = self._take_place()  # this may evict the source, but leaves its bytes
            if place != origin:
                self._backend.copy_page(place, origin)
        else:
            assert source.offloaded is not None
            self._use(source)
            place = self._take_place()
            self._backend.write_page(place, source.offloaded)
            self._release(source)
        return Page(place, users=1)

    def _take_place(self) -> int:
        while not self._free:
            self._evict(next(iter(self._idle)))
        return self._free.pop()

    def _evict(self, page: Page) -> None:
        assert page.place is not None
        if page.offloaded is not None:
            self._free.append(page.place)
            page.place = None
            del self._idle[page]
        elif self._spare_buffers or self._unmade_buffers:
            self._offload(page)
        else:
            self._forget(next(iter(self._offloaded), page))

    def _offload(self, page: Page) -> None:
        assert page.place is not None
        if not self._spare_buffers:  # a buffer is used again, as fresh memory is slower than the copy
            self._spare_buffers.append(np.empty(self._page_bytes, np.uint8))
            self._unmade_buffers -= 1
        page.offloaded = self._spare_buffers.pop()
        self._backend.read_page(page.place, page.offloaded)
        self._offloaded[page] = self._not_offloaded.pop(page)

    def _forget(self, page: Page) -> None:
        """Its descendants go with it. No request uses them, as a request uses all of a page's ancestors."""
        assert page.parent is not None
        del page.parent.children[page.tokens]
        doomed = [page]
        for each in doomed:
            doomed += each.children.values()
            each.children = {}
            self._unlist(each)
            if each.place is not None:
                self._free.append(each.place)
            if each.offloaded is not None:
                self._spare_buffers.append(each.offloaded)


def _longest_match(pages: Iterable[Page], tokens: list[int] | tuple[int, ...]) -> tuple[Page | None, int]:
    best, longest = None, 0
    for page in pages:
        key = page.tokens
        pairs = enumerate(zip(key, tokens, strict=False))
        shared = next((i for i, (held, wanted) in pairs if held != wanted), min(len(key), len(tokens)))
        if shared > longest:
            best, longest = page, shared
    return best, longest
