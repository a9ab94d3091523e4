"""Windows' Subsystem for Linux limits both the RAM that Strata sees and the part that it can pin."""

import contextlib
from pathlib import Path

RAM_ADVICE = (
    "WSL2 gets half of Windows' RAM by default: raise `memory` under [wsl2] in "
    "%UserProfile%\\.wslconfig, and run `wsl --shutdown`"
)


def is_wsl(root: Path = Path("/")) -> bool:
    with contextlib.suppress(OSError):
        return b"microsoft" in (root / "proc/sys/kernel/osrelease").read_bytes().lower()
    return False
