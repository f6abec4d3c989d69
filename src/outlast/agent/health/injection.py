"""Faults that a drill asks for. They touch only this agent and its own tasks."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Generator

from ...base.process import ownership, procs
from ...base.process.procs import Process
from ...protocol.causes import FaultKind
from ...protocol.messages import InjectFault, InjectionReport
from ..attempts.attempt import Attempt
from ..helpers import Answer, Call, Routine
from ..mailbox import Mailbox
from ..node import gpus

TOOL_SECONDS = 30.0


def dcgm_injection(gpu: str, field: int, value: int) -> list[str]:
    # --gpuid is always given: it defaults to 1, not 0.
    return ["dcgmi", "test", "--inject", "--gpuid", gpu, "-f", str(field), "-v", str(value)]


def dcgm_error(code: int | None, output: str) -> str | None:
    if code == 0 and "Successfully injected" in output:
        return None
    meanings = {235: " (no host engine is running)", 227: " (it needs root)", 239: " (no permission)"}
    outcome = "did not answer" if code is None else f"exited {code}{meanings.get(code, '')}"
    return f"dcgmi {outcome}: {' '.join(output.split())[:300]}"


def inject(
    order: InjectFault,
    attempts: dict[int, Attempt],
    mailbox: Mailbox,
    declare_unhealthy: Callable[[str], None],
) -> Routine:
    """The report goes out first, since some faults end this agent."""
    attempt, fault = attempts.get(order.task), order.fault
    if attempt is None or attempt.has_ended:
        mailbox.send(InjectionReport(fault, "the task ended before the fault could be injected", None))
        return
    if fault is FaultKind.DCGM:
        mailbox.send((yield from _inject_into_dcgm(order, order.gpu or attempt.gpus[0])))
        return
    mailbox.send(InjectionReport(fault, None, None))
    mailbox.sync()
    if fault is FaultKind.KILL_TASK:
        last_rank = [
            process for process in attempt.processes.tree if process.session == attempt.processes.leaders[-1].pid
        ]
        _signal(last_rank if len(attempt.processes.leaders) > 1 else attempt.processes.tree, signal.SIGKILL)
    elif fault is FaultKind.HANG_TASK:
        attempt.processes.signal(signal.SIGSTOP)
    elif fault is FaultKind.KILL_AGENT:
        signal.raise_signal(signal.SIGKILL)
    elif fault is FaultKind.LOSE_NODE:
        _stand_still(list(attempts.values()))
    elif fault is FaultKind.BAD_NODE:
        declare_unhealthy("a drill made its health check fail")
    elif fault is FaultKind.PREEMPT:
        signal.raise_signal(signal.SIGTERM)


def _inject_into_dcgm(order: InjectFault, gpu: str) -> Generator[Call, Answer, InjectionReport]:
    listing = yield Call(gpus.query(gpus.BASIC_FIELDS), TOOL_SECONDS)
    # Where Slurm hides other GPUs, ours is index 0 to nvidia-smi but not to DCGM. The UUID is the same to both.
    uuid = next((each.uuid for each in gpus.parse_readings(listing.output) if gpu in each.names), None)
    discovery = yield Call(["dcgmi", "discovery", "-l"], TOOL_SECONDS)
    gpu = gpus.dcgm_id(discovery.output, uuid) or gpu
    answer = yield Call(dcgm_injection(gpu, order.field, order.value), TOOL_SECONDS)
    return InjectionReport(order.fault, dcgm_error(*answer), gpu)


def _stand_still(attempts: list[Attempt]) -> None:
    for attempt in attempts:
        attempt.processes.signal(signal.SIGSTOP)
    _signal(_guardian(), signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)


def _guardian() -> list[Process]:
    """We are a fork of it. If it has just died, our parent is a stranger, such as the user's systemd."""
    parent = procs.look(os.getppid())
    return [parent] if parent and procs.read(parent.pid, "cmdline") == procs.read(os.getpid(), "cmdline") else []


def _signal(processes: list[Process], number: int) -> None:
    for process in processes:
        ownership.send(process, number)
