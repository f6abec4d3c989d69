"""The journal read back, from the snapshot on where there is one."""

from __future__ import annotations

import contextlib
import functools
import os

from ..core.graph.dependencies import Dependencies
from ..core.state.apply import apply
from ..core.state.run import RunState
from ..protocol import facts
from ..protocol.facts import Fact
from ..rundir.folder import FORMAT, RunFolder
from . import journal


def read_state(folder: RunFolder, up_to: int | None = None) -> tuple[RunState, journal.Reader]:
    """The state as the facts alone leave it, and the reader that has read them."""
    if os.path.exists(folder.snapshot):
        from .snapshot import SnapshotError, SnapshotFile

        with contextlib.suppress(SnapshotError):
            snapshot = SnapshotFile(folder)
            state = snapshot.state()
            reader = journal.Reader(folder, functools.partial(apply, state), snapshot.bookmark)
            if reader.read(up_to):
                return state, reader
    state = RunState()
    reader = journal.Reader(folder, functools.partial(apply, state))
    reader.read(up_to)
    return state, reader


def replay(folder: RunFolder) -> RunState:
    state, _ = read_state(folder)
    Dependencies(state).settle()
    return state


def replay_session(folder: RunFolder, session: str) -> RunState | None:
    """The state in which that `run` left the run, whatever later ones did. None if it never began."""
    state, is_over = RunState(), False

    def take(fact: Fact) -> None:
        nonlocal is_over
        is_over = is_over or (isinstance(fact, facts.Planned) and state.plan.session == session)
        if not is_over:
            apply(state, fact)

    journal.Reader(folder, take).read()
    Dependencies(state).settle()
    return state if state.plan.session == session else None


def open_segment(folder: RunFolder, number: int, now: float) -> tuple[RunState, journal.Writer]:
    """For the owner of a new lease: replay the journal, and begin a segment that builds on it. It writes nothing."""
    state, reader = read_state(folder, up_to=number - 1)
    header = facts.LeaseOpened(FORMAT, number, reader.position, now)
    writer = journal.Writer(folder, number, reader.bytes_read)
    # The agents of a run that this folder was copied from are that run's, and must never be touched.
    batch: list[Fact] = [header, *([facts.RunCopied(now)] if 0 < state.lease <= folder.inherited else [])]
    for fact in batch:
        apply(state, fact)
    writer.add(batch)
    return state, writer
