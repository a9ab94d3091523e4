"""Changes that benchmarks and tests make to an engine's workers, so that the product has no switch for them.

A worker inherits `startup/` on its PYTHONPATH, and Python runs the sitecustomize.py there before all else.
"""

import importlib.machinery
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from strata.tools.bench.hooks import scripted_drafts, small_card

VARIABLE = "STRATA_BENCH_HOOKS"
_HOOKS: dict[str, tuple[str, Callable[..., None]]] = {  # the module that each waits for, and its patch
    "card": ("strata.kernels.cuda.gpu", small_card.patch),
    "drafts": ("strata.workers.primary.speculation.mtp", scripted_drafts.patch),
}


@contextmanager
def in_workers(**hooks: dict[str, Any]) -> Iterator[None]:
    """Applies to the processes that start meanwhile. Each hook's value holds the arguments of its patch."""
    from unittest import mock  # slow to import, and the workers do not need it

    paths = [str(Path(__file__).parent / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {VARIABLE: json.dumps(hooks), "PYTHONPATH": os.pathsep.join(paths)}
    with mock.patch.dict(os.environ, variables if hooks else {}):
        yield


def install(**hooks: dict[str, Any]) -> None:
    """Applies to this process, for good."""
    for name, arguments in hooks.items():
        module, patch = _HOOKS[name]
        if module in sys.modules:
            patch(sys.modules[module], **arguments)
        else:
            sys.meta_path.insert(0, _AfterImport(module, partial(patch, **arguments)))


class _AfterImport:
    """Patches a module once it is imported, so that a worker loads nothing that it would not have loaded."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec, patch = next(filter(None, others)), self._patch

        class Loader(importlib.machinery.SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                patch(module)

        spec.loader = Loader(name, str(spec.origin))
        return spec
