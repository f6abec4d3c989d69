"""A coordinator's process. Its arguments are those of `protocol.programs.coordinator_command`, and `--plan`."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
import traceback

from ..backends import gateway_for
from ..base import calls, procs, records
from ..base.background import Workers
from ..base.clock import SYSTEM_CLOCK
from ..base.errors import OutlastError, is_disk_full
from ..protocol.causes import EndKind
from ..protocol.folder import RunFolder
from ..protocol.gateway import Context
from ..protocol.lease import BEAT_SECONDS, Lease, LeaseState, Watcher
from ..protocol.plan import Plan
from ..protocol.programs import ACQUIRED, AWAIT_ARGUMENTS, ON_VACANCY, PEER
from . import disk
from .loop import Coordinator, DeposedError
from .tenure import LONGEST_LEASE, take_office

BEATS_TO_BE_SURE = 3  # that a live lease has an owner, so that a standby is not needed
_GC_THRESHOLDS = (50_000, 20, 100)


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[0] == AWAIT_ARGUMENTS:
        if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
            return
        arguments = records.decode(line[:-1])["arguments"]
    path, after, *flags = arguments
    folder = RunFolder.open(path)
    host = next((flag.partition("=")[2] for flag in flags if flag.startswith("--host=")), None)
    plan = None
    if "--plan" in flags:
        line = sys.stdin.buffer.readline()
        if not line.endswith(b"\n"):
            return
        plan = Plan.from_json(records.decode(line[:-1]))
    if host is None and os.fork():
        os._exit(0)  # nobody has to reap us
    os.chdir("/")
    os.environ[PEER] = folder.id
    lease = _acquire(folder, _await_vacancy(folder) if after == ON_VACANCY else int(after))
    if host is None:
        with contextlib.suppress(BrokenPipeError):
            print(ACQUIRED if lease else "taken", flush=True)
    if lease:
        _detach_output(folder)
        _hold(Context(folder, lease.number, host, SYSTEM_CLOCK, Workers()), lease, plan)
    os._exit(0)


def _await_vacancy(folder: RunFolder) -> int | None:
    watcher = Watcher(folder.leases)
    while (state := watcher.look()) is LeaseState.LIVE and watcher.changes < BEATS_TO_BE_SURE:
        time.sleep(BEAT_SECONDS / 3)
    return watcher.number if state is LeaseState.VACANT else None


def _acquire(folder: RunFolder, after: int | None) -> Lease | None:
    if after is None:
        return None
    try:
        return Lease.acquire(folder.leases, after, LONGEST_LEASE, procs.identity(os.getpid()))
    except OSError as error:
        sys.exit(f"{folder.path} could not be written ({error.strerror}). Mend that, then run again.")


def _detach_output(folder: RunFolder) -> None:
    try:
        log = os.open(folder.coordinator_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    calls.keep_saving_to(folder.calls_log)


def _hold(context: Context, lease: Lease, plan: Plan | None) -> None:
    """Coordinate, and leave in the lease how that ended."""
    stop = threading.Event()
    heart = threading.Thread(target=_beat, args=(lease, stop), daemon=True)
    heart.start()
    coordinator: Coordinator | None = None
    message = ""
    try:
        gc.disable()  # reading the journal makes millions of objects, and no garbage
        coordinator = take_office(context, lease, plan, gateway_for)
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        gc.enable()
        if coordinator:
            coordinator.run()
            ending = coordinator.engine.state.ending
            message = ending.message if ending else ""
    except DeposedError:
        return
    except OutlastError as error:
        message = str(error)
    except Exception as error:
        message = _end_after(error, context.folder, coordinator)
    stop.set()
    heart.join()
    state = LeaseState.VACANT if coordinator and coordinator.has_handed_over else LeaseState.ENDED
    lease.give_up(state, message, failed=bool(message) and coordinator is None)
    if coordinator:
        coordinator.leave()


def _end_after(error: Exception, folder: RunFolder, coordinator: Coordinator | None) -> str:
    """Give back the nodes if that can still be done, and return what to tell the user."""
    if is_disk_full(error):
        message = disk.give_way(folder, str(error))
    else:
        message = f"outlast has a bug ({error!r}; see {folder.coordinator_log}). Run again to resume."
        traceback.print_exc()
    with contextlib.suppress(Exception):
        if coordinator:
            coordinator.end(EndKind.STOPPED, message)
            coordinator.run()
    return message


def _beat(lease: Lease, stop: threading.Event) -> None:
    while not stop.wait(BEAT_SECONDS):
        with contextlib.suppress(OSError):
            lease.beat()
