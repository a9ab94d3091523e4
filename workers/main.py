"""The entry of every worker process: `python -P -m strata.workers.main NAME`. See handover.py."""

import contextlib
import ctypes
import importlib
import os
import signal
import socket
import string
import sys
import threading
import time
import traceback
from types import ModuleType
from typing import NoReturn

from strata.shm.errors import InputError, StrataError
from strata.workers import handover
from strata.workers.backends import BACKENDS, BackendName
from strata.workers.channel import Channel
from strata.workers.messages import Alive, Failed
from strata.workers.specs import CPU_EXPERTS, PLANNER, PRIMARY, ROUTER, SUPERVISOR, WorkerSpec

_MODULES = {
    ROUTER: "router.worker",
    PRIMARY: "primary",
    PLANNER: "planner.worker",
    CPU_EXPERTS: "cpu_experts",
}
_MODULES_BY_ROLE = {"helper": "helper", "peer": "helper", "stage": "stage"}
_PR_SET_PDEATHSIG = 1
# Libraries size their pools by the host's cores, and those threads would compete with the engine's own.
_NO_THREAD_POOLS = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def main() -> NoReturn:
    name, line = sys.argv[1], socket.socket(fileno=sys.stdin.fileno())
    standby = handover.receive_standby(line)
    _die_with_supervisor(name, standby.supervisor_pid)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for answers
    os.environ.update(_NO_THREAD_POOLS)
    with contextlib.suppress(Exception):  # `_run` meets the same problem, and can report it
        _load_ahead(name, standby.backend)
    try:
        spec = handover.receive_spec(line)
    except EOFError:
        os._exit(1)

    channel = Channel(spec.run_id, spec.name)
    threading.Thread(target=_send_heartbeats, args=(spec, channel), name="heartbeat", daemon=True).start()
    failure = _run(spec, channel)
    if failure:
        channel.send(SUPERVISOR, failure)
    channel.close()
    sys.stdout.flush()
    os._exit(1 if failure else 0)  # the interpreter's own teardown could wait for native threads or the GPU


def _load_ahead(name: str, backend: BackendName | None) -> None:
    if backend:
        BACKENDS[backend].load_ahead()
    _module_of(name)


def _module_of(name: str) -> ModuleType:
    module = _MODULES.get(name) or _MODULES_BY_ROLE[name.rstrip(string.digits)]
    return importlib.import_module(f"strata.workers.{module}")


def _run(spec: WorkerSpec, channel: Channel) -> Failed | None:
    try:
        _module_of(spec.name).run(spec, channel)
    except StrataError as error:
        return Failed(worker=spec.name, reason=str(error), bad_input=isinstance(error, InputError))
    except Exception:
        return Failed(worker=spec.name, reason=traceback.format_exc().rstrip())
    return None


def _die_with_supervisor(name: str, supervisor_pid: int) -> None:
    """Has the kernel kill this worker when the supervisor dies, which works even inside a GPU call.

    The router makes no GPU calls, so it gets a signal that it can catch, and prints the reason.
    """

    def report_and_exit() -> NoReturn:
        signal.sigwait({signal.SIGUSR1})
        line = f"strata: the supervisor (pid {supervisor_pid}) died, so its workers end\n"
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), line.encode())
        os._exit(1)

    death_signal = signal.SIGKILL
    if name == ROUTER:
        death_signal = signal.SIGUSR1
        # A handler would not run if the signal came just before the main thread slept inside ZeroMQ.
        signal.pthread_sigmask(signal.SIG_BLOCK, {death_signal})  # later threads inherit this
        threading.Thread(target=report_and_exit, name="supervisor watch", daemon=True).start()
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(death_signal)):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != supervisor_pid:  # it died before the line above
        os.kill(os.getpid(), death_signal)


def _send_heartbeats(spec: WorkerSpec, channel: Channel) -> None:
    """Native calls release the GIL, so a busy worker keeps sending these, and only a frozen one stops."""
    while True:
        channel.send(SUPERVISOR, Alive(worker=spec.name))
        time.sleep(min(1.0, spec.run.patience_s / 4))


if __name__ == "__main__":
    main()
