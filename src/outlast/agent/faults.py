"""Faults that a drill asks for. They touch only this agent and its own tasks."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from ..base import ownership, procs
from ..base.procs import Process
from ..base.records import Json
from . import gpus
from .attempt import Attempt
from .helpers import Call, Routine
from .mailbox import Mailbox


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
    order: Json,
    attempt: Attempt | None,
    attempts: dict[int, Attempt],
    mailbox: Mailbox,
    declare_unfit: Callable[[str, None], None],
) -> Routine:
    fault, error, gpu = order["fault"], None, None
    if attempt is None or attempt.ended_at is not None:
        error = "the task ended before the fault could be injected"
    elif fault == "dcgm":
        gpu = attempt.gpus[0]
        listing = yield Call(gpus.query(gpus.BASIC_FIELDS), 30)
        # Where Slurm hides other GPUs, ours is index 0 to nvidia-smi but not to DCGM. The UUID is the same to both.
        uuid = next((each.names[1] for each in gpus.parse_readings(listing.output) if gpu in each.names), None)
        gpu = gpus.dcgm_id((yield Call(["dcgmi", "discovery", "-l"], 30)).output, uuid) or gpu
        error = dcgm_error(*(yield Call(dcgm_injection(gpu, order["field"], order["value"]), 30)))
    mailbox.send({"t": "injected", "fault": fault, "error": error, "gpu": gpu})
    mailbox.sync()
    if error or attempt is None:
        return
    if fault == "kill-task":
        last_rank = [process for process in attempt.tree if process.session == attempt.leaders[-1].pid]
        _signal(last_rank if len(attempt.leaders) > 1 else attempt.tree, signal.SIGKILL)
    elif fault == "hang-task":
        attempt.signal(signal.SIGSTOP)
    elif fault == "kill-agent":
        signal.raise_signal(signal.SIGKILL)
    elif fault == "lose-node":
        for each in attempts.values():
            each.signal(signal.SIGSTOP)
        _signal(_guardian(), signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
    elif fault == "bad-node":
        declare_unfit("a drill made its health check fail", None)
    elif fault == "preempt":
        signal.raise_signal(signal.SIGTERM)


def _guardian() -> list[Process]:
    """We are a fork of it. If it has just died, our parent is a stranger, such as the user's systemd."""
    parent = procs.look(os.getppid())
    return [parent] if parent and procs.read(parent.pid, "cmdline") == procs.read(os.getpid(), "cmdline") else []


def _signal(processes: list[Process], number: int) -> None:
    for process in processes:
        ownership.send(process, number)
