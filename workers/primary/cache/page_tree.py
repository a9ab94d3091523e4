"""The tree in which the prefix cache finds KV pages by their tokens.

A page's content depends only on its own tokens and on those of its ancestors. A lookup is a
bisection, so it stays quick however many prompts begin alike.
"""

import bisect
import operator
from dataclasses import dataclass, field

from strata.kernels.abi import PAGE
from strata.shm.segment import Bytes

Tokens = tuple[int, ...]

_TOKENS = operator.attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    physical: int | None  # its number on the device, if it is there
    offloaded: Bytes | None = None  # its copy in RAM
    users: int = 0  # running requests
    is_shared: bool = False  # a second request has found it
    idle_since: int = 0  # by PageStore's count of steps
    tokens: Tokens = ()  # those whose KV it holds
    parent: "Page | None" = None
    children: list["Page"] = field(default_factory=list)  # sorted by tokens

    def attach(self, parent: "Page", tokens: Tokens) -> None:
        """Enters the tree, or updates its tokens there."""
        self.detach()
        self.parent, self.tokens = parent, tokens
        bisect.insort(parent.children, self, key=_TOKENS)

    def detach(self) -> None:
        if self.parent:
            siblings = self.parent.children
            del siblings[siblings.index(self, bisect.bisect_left(siblings, self.tokens, key=_TOKENS))]
            self.parent = None

    def closest_child(self, tokens: Tokens) -> tuple["Page | None", int]:
        """The child that begins with the most of these tokens, and how many those are."""
        after = bisect.bisect_left(self.children, tokens, key=_TOKENS)
        best, longest = None, 0
        for child in self.children[max(after - 1, 0) : after + 1]:  # it is a neighbour in sorted order
            if (shared := _shared_length(child.tokens, tokens)) > longest:
                best, longest = child, shared
        return best, longest

    def match(self, tokens: list[int], limit: int) -> tuple[list["Page"], "Page | None", int]:
        """Follows the first `limit` tokens down the tree.

        Returns the full pages that match, a page that matches in part, and the tokens that all of them hold.
        """
        pages: list[Page] = []
        parent = self
        while True:
            start = len(pages) * PAGE
            child, shared = parent.closest_child(tuple(tokens[start : min(start + PAGE, limit)]))
            if child is None or shared < PAGE:
                return pages, child, start + shared
            pages.append(parent := child)


def _shared_length(first: Tokens, second: Tokens) -> int:
    if first == second:
        return len(first)
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
