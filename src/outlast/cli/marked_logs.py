"""The logs of several tasks as one stream, with each line marked by its task."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..base.io.records import Json
from ..base.text import printable
from ..client.liveness import Liveness
from ..core.graph.selection import select
from ..core.state.records import RUNNING, WAITING
from ..store.attempt_files import Log
from ..store.attempts import AttemptRecord
from ..store.history import History
from .shared import Filter, laptop

POLL_EVERY = 0.25
LONGEST_LINE = 1 << 16  # bytes; a longer line is printed without waiting for its end


@dataclass
class _Cursor:
    """How far one log has been read."""

    offset: int = 0
    unfinished: bytes = b""

    def lines(self, log: Log, is_whole: bool) -> Iterator[bytes]:
        for chunk in log.chunks(self.offset):
            self.offset += len(chunk)
            lines = (self.unfinished + chunk).splitlines(keepends=True)
            has_end = lines[-1].endswith(b"\n") or len(lines[-1]) > LONGEST_LINE
            self.unfinished = b"" if has_end else lines.pop()
            yield from lines
        if is_whole and self.unfinished:
            yield self.unfinished


class _Progress(NamedTuple):
    """How far all the logs have been printed."""

    next_attempt: dict[int, int]  # of each task: the first that has not been printed whole
    cursors: dict[tuple[int, int, str], _Cursor]  # by task, attempt and node

    def to_json(self) -> Json:
        still_open = ((key, each) for key, each in self.cursors.items() if key[1] >= self.next_attempt[key[0]])
        offsets = [[*key, cursor.offset - len(cursor.unfinished)] for key, cursor in still_open]
        return {"next": list(self.next_attempt.items()), "offsets": offsets}

    @classmethod
    def from_json(cls, data: Json) -> _Progress:
        cursors = {(task, attempt, node): _Cursor(offset) for task, attempt, node, offset in data["offsets"]}
        return cls(dict(data["next"]), cursors)


def print_marked(history: History, only: Filter, follow: bool, number: int | None, raw: bool, as_json: bool) -> None:
    """Of each task, the attempt of that `number`; or else the latest, and with `follow` those that come after it."""
    liveness = Liveness(history.folder)
    tasks: list[int] = []
    selected_at: tuple[int, int] | None = None  # the run's counts of tasks and of edits, when `tasks` were selected
    typed_on = laptop() if follow else None
    progress = _Progress.from_json(typed_on.bookmark) if typed_on and typed_on.bookmark else _Progress({}, {})
    next_attempt, cursors = progress
    while True:
        is_live = follow and liveness.summary().is_live
        history.refresh()
        state = history.state
        if selected_at != (len(state.ids), state.edits):
            selected_at = (len(state.ids), state.edits)
            tasks = select(state, only)
        unfinished = any(state.status[task] in (WAITING, RUNNING) and state.may_run(task) for task in tasks)
        is_open = is_live and (unfinished or any(stage.wanted and not stage.listed for stage in state.stages.values()))
        for task in tasks:
            first = next_attempt.setdefault(task, number or max(1, state.attempts[task]))
            attempts = history.attempts(task) if state.attempts[task] >= first else []
            for attempt in (each for each in attempts if first <= each.number <= (number or each.number)):
                is_whole = attempt.wall is not None or not is_open
                for log in history.logs(attempt):
                    cursor = cursors.setdefault((task, attempt.number, log.node), _Cursor())
                    _print(state.ids[task], attempt, log, cursor.lines(log, is_whole), raw, as_json)
                next_attempt[task] = attempt.number + 1 if is_whole else attempt.number
        if not is_open:
            return
        if typed_on:
            typed_on.save_bookmark(progress.to_json())
        time.sleep(POLL_EVERY)


def _print(task_id: str, attempt: AttemptRecord, log: Log, lines: Iterator[bytes], raw: bool, as_json: bool) -> None:
    mark = printable(task_id)
    if attempt.number > 1:
        mark += f" attempt {attempt.number}"
    if attempt.ranks:
        mark += printable(f" {log.node}")
    for line in lines:
        if as_json:
            entry = {"id": task_id, "attempt": attempt.number, "node": log.node, "log": line.decode(errors="replace")}
            sys.stdout.buffer.write(json.dumps(entry).encode() + b"\n")
        else:
            text = line.rstrip(b"\r\n")
            sys.stdout.buffer.write(
                b"%b | %b\n" % (mark.encode(), text if raw else printable(text.decode(errors="replace")).encode())
            )
    sys.stdout.buffer.flush()
