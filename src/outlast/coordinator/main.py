"""A coordinator's process. Its arguments are those of `protocol.programs.coordinator_command`, and `--plan`."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ..backends import gateway_for
from ..backends.gateway import Context, Gateway
from ..base.background import Workers
from ..base.backoff import exponential
from ..base.clock import SYSTEM_CLOCK
from ..base.errors import OutlastError
from ..base.io import bell, call_log, records
from ..base.io.retry import DEFAULT_OUTAGE, patiently
from ..base.process import procs
from ..core.decisions import Moment
from ..core.engine import Engine
from ..core.events import Begin
from ..core.scheduling.topology import Topology
from ..core.state.run import RunState
from ..protocol.causes import EndKind
from ..protocol.plan import Plan, Site
from ..protocol.programs import ACQUIRED, AWAIT_ARGUMENTS, ON_VACANCY, PEER, coordinator_command
from ..rundir.folder import RunFolder
from ..rundir.lease import BEAT_SECONDS, Lease, LeaseState, Watcher
from ..store.replay import open_segment
from . import disk
from .loop import Coordinator, DeposedError
from .storage import FolderLostError, Storage

BEATS_TO_BE_SURE = 3  # that a live lease has an owner, so that a standby is not needed
TRIES_WHILE_IDLE = 2  # by new coordinators, after a bug
LONGEST_PAUSE = 30.0  # before one of them
LEAST_STAY = 60.0  # for the run folder to take the last word
_GC_THRESHOLDS = (50_000, 20, 100)
YOUNG_LEASE_SECONDS = 60.0
MAX_QUICK_DEATHS = 20
SHORTEST_LEASE, LONGEST_LEASE = 5.0, 30.0  # the silence after which others take over
LEASES_TO_BE_LOST = 4  # so that a takeover is done before an agent could be missed


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[0] == AWAIT_ARGUMENTS:
        if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
            return
        arguments = records.decode(line[:-1])["arguments"]
    path, after, *flags = arguments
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
    try:
        owner = _acquire(path, after, host)
    except OutlastError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{path} could not be written ({error.strerror}). Fix that, then run again.")
    if host is None:
        with contextlib.suppress(BrokenPipeError):
            print(ACQUIRED if owner else "taken", flush=True)
    if owner:
        _detach_output(owner.context.folder)
        _hold(owner, plan)
    os._exit(0)


class _Ownership(NamedTuple):
    """What a coordinator has once it holds the lease."""

    context: Context
    lease: Lease
    storage: Storage


def _acquire(path: str, after: str, host: str | None) -> _Ownership | None:
    folder = RunFolder.open(path)
    if folder.inherited:
        folder.settle()  # before a lease of its own is taken for the other run's
    os.environ[PEER] = folder.id
    number = _await_vacancy(folder) if after == ON_VACANCY else int(after)
    if number is None:
        return None
    lease = Lease.acquire(folder.leases, number, LONGEST_LEASE, procs.identity(os.getpid()))
    if lease is None:
        return None
    context = Context(folder, lease.number, host, SYSTEM_CLOCK, Workers())
    return _Ownership(context, lease, Storage(context, lease))


def _await_vacancy(folder: RunFolder) -> int | None:
    watcher = Watcher(folder.leases)
    while (state := patiently(watcher.look, DEFAULT_OUTAGE)) is LeaseState.LIVE and watcher.changes < BEATS_TO_BE_SURE:
        time.sleep(BEAT_SECONDS / 3)
    return watcher.number if state is LeaseState.VACANT else None


def _detach_output(folder: RunFolder) -> None:
    try:
        log = os.open(folder.coordinator_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    call_log.keep_saving_to(folder.calls_log)


def _hold(owner: _Ownership, plan: Plan | None) -> None:
    """Coordinate, and leave in the lease how that ended."""
    context, lease, storage = owner
    stop = threading.Event()
    heart = threading.Thread(target=_beat, args=(lease, stop), daemon=True)
    heart.start()
    own_bell = bell.Bell(context.folder.id, bell.COORDINATOR)
    coordinator: Coordinator | None = None
    try:
        gc.disable()  # reading the journal makes millions of objects, and no garbage
        coordinator = take_over(context, lease, storage, plan, gateway_for)
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        gc.enable()
        message = _see_through(coordinator, own_bell) if coordinator else ""
    except DeposedError:
        return
    except (OutlastError, FolderLostError) as error:
        message = str(error)
    except Exception as error:
        message = _report(error, context.folder)
        if coordinator and _is_worth_another_try(coordinator.engine.state):
            _start_afresh(owner, coordinator.engine.state, stop, heart)
        _give_back_nodes(coordinator, message)
    stop.set()
    heart.join()
    _leave(owner, coordinator, message)


def _see_through(coordinator: Coordinator, own_bell: bell.Bell) -> str:
    threading.Thread(target=_answer_the_bell, args=(coordinator, own_bell), daemon=True).start()
    coordinator.run()
    ending = coordinator.engine.state.ending
    return ending.message if ending else ""


def _leave(owner: _Ownership, coordinator: Coordinator | None, message: str) -> None:
    def write() -> None:
        if coordinator:
            with contextlib.suppress(OSError):  # on a full disk, the lease can still be rewritten
                coordinator.save_the_rest()
        owner.lease.give_up(state, message, failed=bool(message) and coordinator is None)
        bell.ring(owner.context.folder.id, bell.FOLLOWER)

    state = LeaseState.VACANT if coordinator and coordinator.has_handed_over else LeaseState.ENDED
    is_in_a_job = owner.context.host is not None  # which staying would hold
    owner.storage.leave_word(write, 0 if is_in_a_job else max(owner.storage.outage, LEAST_STAY))
    if coordinator and is_in_a_job:
        coordinator.notifier.await_senders()
    if coordinator:
        coordinator.leave()


def _report(error: Exception, folder: RunFolder) -> str:
    """Log it, and return what to tell the user should it end the run."""
    with contextlib.suppress(OSError):
        if isinstance(error, OSError | ImportError):  # the machine's fault, or that of a Python that has been moved
            print(f"outlast: {error}", file=sys.stderr, flush=True)
            return f"The coordinator could not go on ({error}). Fix that, then run again to resume."
        traceback.print_exc()
    return f"outlast has a bug ({error!r}; see {folder.coordinator_log}). Run again to resume."


def _quick_deaths(state: RunState) -> int:
    """How many coordinators in a row have died young, with no attempt finished."""
    young = itertools.takewhile(lambda seconds: seconds < YOUNG_LEASE_SECONDS, reversed(state.fruitless_leases))
    return len(list(young))


def _is_worth_another_try(state: RunState) -> bool:
    """A fault that every coordinator meets ends the run: soon if nothing is running, else after some minutes."""
    has_work_to_protect = bool(state.assigned) and not state.ending
    return _quick_deaths(state) < (MAX_QUICK_DEATHS - 1 if has_work_to_protect else TRIES_WHILE_IDLE)


def _start_afresh(owner: _Ownership, state: RunState, stop: threading.Event, heart: threading.Thread) -> NoReturn:
    """Vacate the lease, and contend for the next with a state that is read from the journal. Tasks run on."""
    context, lease, storage = owner
    time.sleep(exponential(1, _quick_deaths(state), LONGEST_PAUSE) - 1)
    stop.set()
    heart.join()
    storage.leave_word(lambda: lease.give_up(LeaseState.VACANT), storage.outage)
    argv = coordinator_command(sys.executable, context.folder.path, lease.number, context.host)
    deadline = time.monotonic() + storage.outage
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            os.execv(argv[0], argv)
        time.sleep(BEAT_SECONDS)  # for a Python that is away
    os._exit(1)


def _give_back_nodes(coordinator: Coordinator | None, message: str) -> None:
    with contextlib.suppress(Exception):
        if coordinator:
            coordinator.end(EndKind.STOPPED, message)
            coordinator.run()


def _answer_the_bell(coordinator: Coordinator, own: bell.Bell) -> None:
    while select.select([own], [], []):
        own.silence()
        coordinator.answer_the_bell()


def _beat(lease: Lease, stop: threading.Event) -> None:
    while not stop.wait(BEAT_SECONDS):
        with contextlib.suppress(OSError):
            lease.beat()


def take_over(
    context: Context, lease: Lease, storage: Storage, plan: Plan | None, gateway_for: Callable[[Site], Gateway]
) -> Coordinator | None:
    """None if there is no run to coordinate, as when the first coordinator died before it wrote the plan down."""
    state, writer = storage.retry(lambda: open_segment(context.folder, lease.number, context.clock.time()))
    storage.state = state
    storage.retry(writer.sync)
    storage.retry(lease.note_journal)
    if plan and plan.session != state.plan.session:
        if state.agents and (state.ending or not state.plan.site.is_same_place(plan.site)):
            outgoing = Coordinator(context, lease, storage, state, writer, gateway_for(state.plan.site))
            outgoing.end(EndKind.STOPPED)
            outgoing.run()
        now = Moment(context.clock.time(), context.clock.monotonic())
        # Its commands are dropped: an agent is told again what to stop, once it is in step.
        writer.add(Engine(state, Topology()).handle(Begin(plan), now).facts)
        storage.retry(writer.sync)
    disk.keep_reserve(context.folder)
    if not state.plan.session:
        return None
    lease.content.timeout = min(max(state.plan.site.lost_after / LEASES_TO_BE_LOST, SHORTEST_LEASE), LONGEST_LEASE)
    coordinator = Coordinator(context, lease, storage, state, writer, gateway_for(state.plan.site))
    if _quick_deaths(state) >= MAX_QUICK_DEATHS:
        coordinator.end(
            EndKind.STOPPED, f"{MAX_QUICK_DEATHS} coordinators in a row died soon after starting. Run again to resume."
        )
    return coordinator
