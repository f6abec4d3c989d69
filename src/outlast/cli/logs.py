from __future__ import annotations

import codecs
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

import click

from ..base.errors import OutlastError
from ..base.text import printable
from ..client.liveness import Liveness
from ..core.state.records import RUNNING, STATUS_NAMES, WAITING
from ..report.progress import say
from ..store.attempt_files import Log
from ..store.attempts import AttemptRecord
from ..store.history import History
from .marked_logs import POLL_EVERY, print_marked
from .shared import Filter, check_only, dir_option, json_option, laptop, only_option, open_run, print_json

_LogKey = tuple[int, str]  # an attempt's number, and a node


def complete_task(ctx: click.Context, _param: click.Parameter, typed: str) -> list[str]:
    try:
        ids = History(open_run(ctx.params.get("folder"))).state.ids
    except OutlastError:
        return []
    return [printable(task_id) for task_id in itertools.islice((id_ for id_ in ids if id_.startswith(typed)), 200)]


@click.command()
@click.argument("task", required=False, shell_complete=complete_task)
@only_option
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the task ends.")
@click.option(
    "--attempt", "number", type=click.IntRange(1), metavar="N", help="An earlier attempt. Default: the latest."
)
@click.option("--raw", is_flag=True, help="Print the bytes as they are, escape codes and all.")
@dir_option
@json_option
def logs(
    task: str | None, only: Filter, follow: bool, number: int | None, raw: bool, folder: str | None, as_json: bool
) -> None:
    """Print a task's output. Any unique part of its id will do. With --only, print several tasks' output.

    \b
    Examples:
      outlast logs 'lr=1e-4,seed=2'
      outlast logs fetch -f
      outlast logs fetch --attempt 1
      outlast logs -f --only lr=1e-4
    """
    if (task is None) != bool(only):
        raise OutlastError("Name one task, as in `outlast logs seed=2`; or else several, with --only KEY=A,B.")
    history = History(open_run(folder))
    if task is None:
        check_only(history, only)
        print_marked(history, only, follow, number, raw, as_json)
    else:
        _print_one(history, history.find(task), follow, number, raw, as_json)


def _print_one(history: History, task: int, follow: bool, number: int | None, raw: bool, as_json: bool) -> None:
    """The attempt of that `number`; or else the latest, and with `follow` those that come after it."""
    liveness = Liveness(history.folder)
    name, attempts = history.state.ids[task], history.attempts(task)
    if number and not follow and all(attempt.number != number for attempt in attempts):
        raise OutlastError(f"{name} has no attempt {number}. It has had {len(attempts)}.")
    if not attempts and not follow:
        say(f"{name} has not started: it is {STATUS_NAMES[history.state.status[task]]}.")
    printer = _Printer(history, raw, as_json)
    first = number or (attempts[-1].number if attempts else 1)
    if (typed_on := laptop() if follow else None) and typed_on.bookmark:
        first = typed_on.bookmark["first"]
        printer.printed = {(attempt, node): size for attempt, node, size in typed_on.bookmark["printed"]}
    while True:
        is_open = follow and history.state.status[task] in (WAITING, RUNNING) and liveness.summary().is_live
        if follow and not is_open:
            history.refresh()
        wanted = [
            each for each in history.attempts(task) if each.number == number or (not number and each.number >= first)
        ]
        for attempt in wanted:
            printer.print_more(attempt)
        if typed_on:
            typed_on.save_bookmark({"first": first, "printed": [[*key, size] for key, size in printer.printed.items()]})
        if not is_open or (number and wanted and wanted[0].wall is not None):
            return
        time.sleep(POLL_EVERY)
        history.refresh()


class _Printer:
    """Prints each part of a log once, however often it is asked for more."""

    def __init__(self, history: History, raw: bool, as_json: bool) -> None:
        self._history, self._raw, self._as_json = history, raw, as_json
        self.printed: dict[_LogKey, int] = {}  # bytes of each log
        # A log that is still being written can end in the middle of a character.
        self._decoders: defaultdict[_LogKey, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._last: _LogKey | None = None  # the log that the latest text came from

    def print_more(self, attempt: AttemptRecord) -> None:
        logs = self._history.logs(attempt)
        for log in logs:
            if self._as_json:
                self._print_json(attempt, log)
            else:
                self._print_text(attempt, log, has_several_nodes=len(logs) > 1)

    def _print_json(self, attempt: AttemptRecord, log: Log) -> None:
        """Each log gets one object at least, even if it is empty."""
        key = (attempt.number, log.node)
        is_first = key not in self.printed
        text = self._decoders[key].decode(b"".join(self._new_chunks(key, log)), final=attempt.wall is not None)
        if text or is_first:
            task_id = self._history.state.ids[attempt.task]
            print_json({"id": task_id, "attempt": attempt.number, "node": log.node, "log": text})

    def _print_text(self, attempt: AttemptRecord, log: Log, has_several_nodes: bool) -> None:
        key = (attempt.number, log.node)
        decoder = self._decoders[key]
        for chunk in self._new_chunks(key, log):
            if key != self._last and (has_several_nodes or self._last):
                say(f"--- attempt {attempt.number} on {log.node}")
            self._last = key
            sys.stdout.buffer.write(chunk if self._raw else printable(decoder.decode(chunk)).encode())
            sys.stdout.buffer.flush()

    def _new_chunks(self, key: _LogKey, log: Log) -> Iterator[bytes]:
        for chunk in log.chunks(self.printed.setdefault(key, 0)):
            self.printed[key] += len(chunk)
            yield chunk
