"""Times each side from the start of its process to the first token of an answer."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import msgspec

from strata.model.gguf.reader import GgufFile
from strata.pipeline import Config, Engine, StrataError
from strata.tools.bench.peer import Peer, gpu_settings
from strata.tools.bench.peer_messages import Load, Time
from strata.tools.bench.stand_in import FIRST_ID

_PROMPT = list(range(FIRST_ID, FIRST_ID + 150))
_CONTEXT = 4096


def time_strata(model: Path, gpu: int, vram_share: float) -> float:
    overrides = {
        "model.source": str(model),
        "model.context": _CONTEXT,
        "job.slots": 1,
        "planner.remember": False,  # earlier runs read the same ids
        "device.0.index": gpu,
        "device.0.expert_cache": f"{100 * vram_share:f}%",
    }
    command = [sys.executable, "-P", "-m", __name__, msgspec.json.encode(overrides).decode()]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        answered, seconds = process.stdout.readline(), time.perf_counter() - start
    if not answered:
        raise StrataError(f"Strata ended with status {process.returncode} before its first token")
    return seconds


def time_peer(model: Path, gpu: int, vram_share: float, threads: int) -> dict[str, float]:
    """By setting: its expert cache with pinned weights, as it decodes fastest, and the file merely mapped."""
    settings = gpu_settings(GgufFile(model), vram_share, len(_PROMPT))
    seconds = {}
    for setting, pinned in ((settings[0], False), (settings[-1], True)):
        load = Load(
            path=str(model),
            gpu=gpu,
            cpu_layers=setting.cpu_layers,
            threads=threads,
            context=_CONTEXT,
            pinned=pinned,
        )
        start = time.perf_counter()
        with closing(Peer(load, [setting])) as peer:
            peer.finish_loading()
            peer.ask(Time(setting.name, _PROMPT, []))
            seconds[f"{setting.name}, {'pinned' if pinned else 'mapped'}"] = time.perf_counter() - start
    return seconds


if __name__ == "__main__":
    with Engine(Config.load(None, msgspec.json.decode(sys.argv[1]))) as engine:
        print(engine.generate(_PROMPT, max_tokens=1, temperature=0).tokens, flush=True)
