"""Python loads this at its start, in a task that has TERM ignored so that a preemption does not kill it.

Its children inherit that, and `multiprocessing.Pool` or `Popen.terminate` would then wait for them for ever. So TERM
from this process, to one that ignores it, becomes KILL. The agent copies this file, and any Python 3 may run it.
"""

import importlib.machinery
import importlib.util
import os
import signal
import sys

_real_kill = os.kill  # noqa: TID251 (the user's own calls pass through)


def _ignores_term(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/status") as status:
            mask = next(line.split()[1] for line in status if line.startswith("SigIgn:"))
    except OSError:
        return False
    return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)


def kill(pid: int, number: int) -> None:
    is_in_vain = number == signal.SIGTERM and pid != os.getpid() and _ignores_term(pid)
    _real_kill(pid, signal.SIGKILL if is_in_vain else number)


def _load_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if signal.getsignal(signal.SIGTERM) is signal.SIG_IGN:
        os.kill = kill  # noqa: TID251
    _load_the_one_that_this_hides()
