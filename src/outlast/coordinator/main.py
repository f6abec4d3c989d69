"""A coordinator's life. Run as `main RUN AFTER [--plan] [--host=NAME]`; AFTER is the lease to succeed, or "vacancy"."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
import traceback

from ..backends.base import HandOver
from ..base import procs, records
from ..base.errors import OutlastError, is_disk_full
from ..core.engine import Engine
from ..core.ledger import Ledger
from ..core.topology import Topology
from ..protocol import lease as leases
from ..protocol.lease import LeaseState
from ..protocol.plan import Plan
from ..protocol.programs import PEER
from ..store import journal
from ..store.folder import RunFolder
from .loop import Coordinator, DeposedError

MAX_BARREN_LEASES = 20
RESERVE_BYTES = 1 << 18  # freed when the disk fills, so that the run can still say why it stopped


def main() -> None:
    path, after, *flags = sys.argv[1:]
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
    number = _await_vacancy(folder) if after == "vacancy" else int(after)
    lease = None
    try:
        lease = None if number is None else leases.Lease.acquire(folder.leases, number, 30, procs.identity(os.getpid()))
        if host is None:
            print("acquired" if lease else "taken", flush=True)
    except BrokenPipeError:
        pass
    except OSError as error:
        sys.exit(f"{folder.path} could not be written ({error.strerror}). Mend that, then run again.")
    if lease:
        _detach_output(folder)
        _hold(folder, lease, plan, host)
    os._exit(0)


def _await_vacancy(folder: RunFolder) -> int | None:
    watcher = leases.Watcher(folder.leases)
    while (state := watcher.look()) is LeaseState.LIVE and watcher.changes < 3:
        time.sleep(0.3)
    return watcher.number if state is LeaseState.VACANT else None


def _detach_output(folder: RunFolder) -> None:
    try:
        log = os.open(folder.coordinator_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)


def _hold(folder: RunFolder, lease: leases.Lease, plan: Plan | None, host: str | None) -> None:
    stop = threading.Event()
    heart = threading.Thread(target=_beat, args=(lease, stop), daemon=True)
    heart.start()
    state, message, coordinator = LeaseState.ENDED, None, None
    try:
        ledger, writer = _open(folder, lease, plan, host)
        if ledger.plan.session:
            lease.content.timeout = min(30, max(ledger.plan.site.lost_after / 4, 5))
            coordinator = Coordinator(folder, lease, ledger, writer, host)
            if ledger.barren_leases >= MAX_BARREN_LEASES:
                coordinator.end(
                    "stopped", f"{MAX_BARREN_LEASES} coordinators in a row died young. Run again to resume."
                )
            else:
                coordinator.run()
            message = ledger.ending["message"] if ledger.ending else None
    except DeposedError:
        return
    except HandOver:
        state = LeaseState.VACANT
    except OutlastError as error:
        message = str(error)
    except Exception as error:
        if is_disk_full(error):
            message = f"{folder.path} could not be written ({error}). Free some space, then run again to resume."
        else:
            message = f"outlast has a bug ({error!r}; see {folder.coordinator_log}). Run again to resume."
            traceback.print_exc()
        with contextlib.suppress(Exception):
            if coordinator:
                coordinator.end("stopped", message)
    stop.set()
    heart.join()
    lease.give_up(state, message or "", failed=bool(message) and coordinator is None)
    if coordinator:
        coordinator.leave()


def _open(folder: RunFolder, lease: leases.Lease, plan: Plan | None, host: str | None) -> tuple[Ledger, journal.Writer]:
    ledger = Ledger()
    reader = journal.Reader(folder, ledger.apply)
    reader.read(up_to=lease.number - 1)
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    writer = journal.Writer(folder, lease.number)
    header = writer.header(reader.position, time.time())
    ledger.apply(header)
    writer.append([header])
    if plan and plan.session != ledger.plan.session:
        old, new = ledger.plan.site, plan.site
        is_elsewhere = (old.backend, old.hosts, old.allocation, old.cpus) != (
            new.backend,
            new.hosts,
            new.allocation,
            new.cpus,
        )
        if ledger.agents and (ledger.ending or is_elsewhere):
            Coordinator(folder, lease, ledger, writer, host).end("stopped", "")
        engine = Engine(ledger, Topology())
        for agent in ledger.departed.values() if is_elsewhere else ():
            if agent.node not in new.hosts:  # no proof of its death can come any more
                engine.agent_dead(agent)
        engine.begin(plan, time.time())
        writer.append(engine.facts)
        writer.sync()
    with contextlib.suppress(OSError):
        if not os.path.exists(folder.reserve):
            records.replace_file(folder.reserve, os.urandom(RESERVE_BYTES))
    return ledger, writer


def _beat(lease: leases.Lease, stop: threading.Event) -> None:
    while not stop.wait(leases.BEAT_SECONDS):
        with contextlib.suppress(OSError):
            lease.beat()
