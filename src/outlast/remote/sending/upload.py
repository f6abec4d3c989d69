"""The laptop's side of sending: it compares, waits for live runs, asks, sends, and has `prepare` run."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from ...agent.staging.file_server import send_file
from ...base.errors import NotFinishedError, OutlastError
from ...base.io.channel import ChannelClosedError
from ...base.text import plural, some_of
from ...protocol import remote
from ...report.progress import say
from ...report.sizes import size_text
from ..connection import Connection
from ..links import Project
from .comparison import Changes, compare
from .selection import Selection

ASKS_ABOVE = 1 << 30  # bytes


class WhenLive(Enum):
    """What to do if files must change under a live run."""

    WAIT = auto()
    REFUSE = auto()
    SEND = auto()  # --now


@dataclass
class Upload:
    """`run` is the folder of the run that the files are for, and `recipes` are read only as a run starts."""

    project: Project
    select: Callable[[], Selection]
    run: str
    recipes: list[str]
    prepare: str | None
    python: str | None  # that `prepare` makes
    when_live: WhenLive
    confirm: Callable[[str], None]
    _agreed_bytes: int = ASKS_ABOVE
    _awaited: str | None = None  # the live run that this waits for, also over a new connection

    def over(self, connection: Connection) -> None:
        while True:
            self._await_the_live_run(connection)
            selection = self.select()
            sizes = {name: file.stamp.size for name, file in selection.files.items()}
            runs = list({self.run, *(link.folder for link in self.project.links)})
            holdings = remote.Holdings.from_json(connection.request(remote.Offer(sizes, runs, self.python)))
            changes = compare(self.project.root, selection, holdings.files)
            _refuse_conflicts(changes, connection)
            if holdings.live_runs:
                changes.leave_out_logs()
            must_prepare = bool(
                self.prepare and (changes.put or changes.deleted or holdings.prepared_by != self.prepare)
            )
            if not self._must_wait(connection, holdings.live_runs, changes, must_prepare):
                break
        self._ask_if_large(changes, connection.host)
        self._send(connection, selection, changes)
        if self.prepare and must_prepare:
            say(f"Running `prepare` on {connection.host}.")
            connection.request_attached(remote.Prepare(self.prepare, self.python))
        connection.request(remote.Release())

    def _must_wait(self, connection: Connection, live: list[str], changes: Changes, must_prepare: bool) -> bool:
        altered = [*(file.path for file in changes.replaced), *changes.deleted]
        if self.run not in live:
            altered = [name for name in altered if name not in self.recipes]
        if not live or self.when_live is WhenLive.SEND or not (altered or must_prepare):
            return False
        run = self.run if self.run in live else live[0]
        change = f"{some_of(altered)} would change" if altered else "`prepare` would run"
        situation = f"{run} is running on {connection.host}, and {change} under it."
        if self.when_live is WhenLive.REFUSE:
            raise OutlastError(
                f"{situation} Nothing has been sent. Use `run --now` to change it as it runs; or wait for it with "
                "`outlast wait`, or stop it with `outlast cancel`, then try again."
            )
        say(
            f"{situation} Nothing is sent or started until that ends, so keep this command open. With --now, it would "
            "change as it runs."
        )
        self._awaited = run
        connection.request(remote.Release())
        return True

    def _await_the_live_run(self, connection: Connection) -> None:
        run = self._awaited
        if run and connection.request_attached(remote.AwaitEnd(run)) and run == self.run:
            raise NotFinishedError(f"{run} was cancelled while this waited, so this does not start. Run it again.")
        self._awaited = None

    def _ask_if_large(self, changes: Changes, host: str) -> None:
        sizes = Counter[str]()
        for file in changes.put:
            sizes[file.path.partition("/")[0]] += file.stamp.size
        if sizes.total() > self._agreed_bytes:
            largest = ", ".join(f"{name} ({size_text(size)})" for name, size in sizes.most_common(3))
            self.confirm(f"Send {size_text(sizes.total())} to {host}? The most is in {largest}.")
            self._agreed_bytes = sizes.total()

    def _send(self, connection: Connection, selection: Selection, changes: Changes) -> None:
        place = f"{connection.host}:{connection.welcome.dir}"
        if changes.put:
            size = size_text(sum(file.stamp.size for file in changes.put))
            say(f"Sending {plural(len(changes.put), 'file')} ({size}) to {place}.")
        if changes.deleted:
            say(f"Deleting {some_of(changes.deleted)} in {place}.")
        if changes.written_there:
            say(f"{some_of(changes.written_there)} changed on {connection.host} after being sent. That is kept.")
        folders = sorted(selection.folders - {""})
        update = remote.Update(changes.put, changes.deleted, changes.same, folders, selection.tracked, selection.commit)
        with contextlib.suppress(ChannelClosedError):  # the host's reason may have arrived
            connection.channel.send(update)
            for file in changes.put:
                path = os.path.join(self.project.root, file.path)
                if file.kind is remote.FileKind.LINK:
                    connection.channel.send(remote.FilePart(file.path, is_last=True), os.fsencode(os.readlink(path)))
                else:
                    send_file(connection.channel, path, file.path)
        connection.reply()


def _refuse_conflicts(changes: Changes, connection: Connection) -> None:
    place, problems = f"{connection.host}:{connection.welcome.dir}", []
    if foreign := [each.path for each in changes.conflicts if each.origin is not remote.Origin.ALTERED]:
        problems.append(f"{place} has its own {some_of(foreign, 10)}, which outlast will not replace.")
    if altered := [each.path for each in changes.conflicts if each.origin is remote.Origin.ALTERED]:
        problems.append(f"In {place}, {some_of(altered, 10)} changed after being sent, and sending would undo that.")
    if problems:
        raise OutlastError(
            *problems,
            "Nothing has been sent. To use the files here, move those there out of the way. To use those there, copy "
            "them here, or move yours out of the project.",
        )
