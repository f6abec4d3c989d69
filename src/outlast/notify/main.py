"""Sends the notice that it is given on its input, and leaves a receipt. Its coordinator does not wait for it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from concurrent.futures import Future, wait

from ..base.background import Workers
from ..base.io import records
from ..base.text import printable, shorten
from ..protocol.notices import SENDING_SECONDS, Notice, Occasion, Receipt
from ..report.plain import headline
from ..report.status import status_json
from ..rundir.folder import RunFolder
from ..rundir.lease import LeaseState, Watcher
from ..store import notices
from . import channels

END_PATIENCE, POLL_EVERY = 10.0, 0.02
LONGEST_MESSAGE = 600


def _message(notice: Notice) -> str:
    summary = notice.summary
    detail = notice.detail or " ".join(summary.problems[:1])
    if notice.occasion is Occasion.STUCK:
        text = f"{summary.name} needs you. {detail}"
    else:
        text = f"{headline(summary)} {detail}"
    return shorten(" ".join(printable(text).split()), LONGEST_MESSAGE)


def _await_the_end(folder: RunFolder, lease: int | None) -> None:
    """So that a command which looks at the run, or starts another, finds that it has ended."""
    watcher, deadline = Watcher(folder.leases), time.monotonic() + END_PATIENCE
    with contextlib.suppress(OSError):
        while watcher.look() is LeaseState.LIVE and watcher.number == lease and time.monotonic() < deadline:
            time.sleep(POLL_EVERY)


def _send(notice: Notice, text: channels.Text) -> list[tuple[str, object]]:
    """By every channel at once. Returns those that failed: the name that the user is shown, and why."""
    workers = Workers()
    names: dict[Future[str | None], str] = {}
    for listener in notice.listeners:
        if command := listener.get("run"):
            run_it = functools.partial(channels.run_command, command, listener["folder"], text)
            names[workers.start(run_it)] = "its command"
        for url in listener.get("to", ()):
            names[workers.start(functools.partial(channels.send_to, url, text))] = channels.shown(url)
    wait(names, SENDING_SECONDS)
    whys = [(name, _why_it_failed(sending)) for sending, name in names.items()]
    if not all(sending.done() for sending in names):
        channels.kill_commands()
    return [(name, why) for name, why in whys if why]


def _why_it_failed(sending: Future[str | None]) -> BaseException | str | None:
    if not sending.done():
        return "it took too long"
    return sending.exception() or sending.result()


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):  # its coordinator has died, and the next will see to it
        sys.exit(1)
    notice = Notice.from_json(records.decode(line[:-1]))
    folder = RunFolder(notice.run_folder)
    if not notice.summary.is_live:
        _await_the_end(folder, notice.summary.lease)
    text = channels.Text(
        notice.occasion, notice.summary.name, _message(notice), json.dumps(status_json(notice.summary, folder))
    )
    failures = _send(notice, text)
    troubles = [f"notify: {name} failed for `{notice.occasion}`: {why}." for name, why in failures]
    notices.save(folder, notice.key, Receipt(troubles))
    os._exit(0)
