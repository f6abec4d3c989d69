"""`notify`: sees what is due, and starts a process of its own to send each, so that none can hold the run up."""

from __future__ import annotations

import contextlib
import dataclasses
import subprocess
import sys
import time
import zlib

from ...backends.gateway import Context
from ...base.io import records
from ...base.process import procs
from ...core.engine import Engine
from ...core.views.summary import summarise
from ...protocol.notices import SENDING_SECONDS, Notice, Occasion
from ...protocol.programs import python_command
from ...store import notices

SENDER = "outlast.notify.main"
OVERDUE_AFTER = SENDING_SECONDS + 30  # for a sender on another host, which we cannot see
MOST_RESENDS = 2


class Notifier:
    """A notice without a receipt is sent again once its sender is gone, whichever coordinator started that."""

    def __init__(self, context: Context, engine: Engine) -> None:
        self._folder, self._clock = context.folder, context.clock
        self._engine, self._state = engine, engine.state
        self._known = notices.keys(self._folder)
        unsent = (notices.load(self._folder, key) for key in self._known if not notices.receipt(self._folder, key))
        self._unconfirmed = {notice.key: notice for notice in unsent if notice}
        self._resends: dict[str, int] = {}
        self._senders: dict[str, subprocess.Popen[bytes]] = {}

    def step(self, is_over: bool = False) -> None:
        """Call it only once what has been decided is in the journal."""
        self._resend(is_over)
        if not self._state.plan.listeners:
            return
        alarms, session = self._engine.alarms, self._state.plan.session
        if self._is_wanted(Occasion.FIRST_FAILURE, f"{session}-failure") and (failure := alarms.first_failure()):
            self._raise(Occasion.FIRST_FAILURE, f"{session}-failure", failure, is_over)
        for name, why in alarms.obstacles().items():
            key = f"{session}-stuck-{self._state.edits}-{zlib.crc32(name.encode()):08x}"
            if self._is_wanted(Occasion.STUCK, key):
                self._raise(Occasion.STUCK, key, why, is_over)
        if is_over and self._is_wanted(Occasion.END, f"{session}-end"):
            self._raise(Occasion.END, f"{session}-end", "", is_over)

    def await_senders(self) -> None:
        """For a coordinator in a job, whose end would kill them."""
        deadline = time.monotonic() + OVERDUE_AFTER
        for sender in self._senders.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                sender.wait(max(0, deadline - time.monotonic()))

    def _is_wanted(self, occasion: Occasion, key: str) -> bool:
        return key not in self._known and any(occasion in each["when"] for each in self._state.plan.listeners)

    def _raise(self, occasion: Occasion, key: str, detail: str, is_over: bool) -> None:
        summary = summarise(self._state, is_live=not is_over)
        summary.lease, summary.request = self._state.lease, {}
        summary.waiting_for = [] if is_over else self._engine.waiting_for()
        listeners = [each for each in self._state.plan.listeners if occasion in each["when"]]
        self._known.add(key)
        self._send(Notice(key, occasion, detail, summary, listeners, self._folder.path))

    def _resend(self, is_over: bool) -> None:
        for key, notice in list(self._unconfirmed.items()):
            is_alive = procs.is_alive(notice.sender) if notice.sender else False
            if is_alive is None:
                is_alive = not is_over and self._clock.time() - notice.at < OVERDUE_AFTER
            has_sent = key in self._senders and self._senders[key].poll() == 0  # even if it could write no receipt
            if has_sent or notices.receipt(self._folder, key) or self._resends.get(key, 0) >= MOST_RESENDS:
                del self._unconfirmed[key]
            elif not is_alive:
                self._resends[key] = self._resends.get(key, 0) + 1
                self._send(notice)

    def _send(self, notice: Notice) -> None:
        notice = self._unconfirmed[notice.key] = dataclasses.replace(notice, sender=None, at=self._clock.time())
        with contextlib.suppress(OSError):
            argv = python_command(sys.executable, SENDER, isolated=False)
            sender = self._senders[notice.key] = subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True)
            notice.sender = procs.identity(sender.pid)
            notices.save(self._folder, notice.key, notice)
            assert sender.stdin is not None
            with sender.stdin:
                sender.stdin.write(records.encode(notice.to_json()))
