"""Running one of outlast's commands on a login node, as if it had been typed there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ..base.io.records import Json, write_for_the_user
from ..protocol import remote
from .client import PATIENCE_TO_ASK, PATIENCE_TO_WATCH, Client
from .connection import Connection
from .ledger import Ledger


@dataclass
class RemoteCommand:
    """It remembers how far it has come, for the next connection."""

    args: list[str]
    reports: list[str] = field(default_factory=list)  # the files that it may write here
    follows: bool = False  # it may last as long as the run
    is_repeatable: bool = True
    before: Callable[[Connection], None] = lambda _: None  # not called again once there is a bookmark
    on_first_bookmark: Callable[[Connection], None] = lambda _: None
    bookmark: Json | None = None

    def run(self, client: Client) -> int:
        def may_repeat() -> bool:
            return self.is_repeatable and (self.follows or not client.streams.has_printed)

        patience = PATIENCE_TO_WATCH if self.follows else PATIENCE_TO_ASK
        return client.do(lambda connection: self._run_over(connection, client), patience, may_repeat)

    def _run_over(self, connection: Connection, client: Client) -> int:
        def keep(bookmark: Json) -> None:
            if self.bookmark is None:
                self.on_first_bookmark(connection)
            self.bookmark = bookmark

        def take_part(part: remote.FilePart, content: bytes) -> None:
            if part.path in self.reports:
                write_for_the_user(part.path, content)
                with contextlib.suppress(OSError):
                    Ledger(client.project.root).note_a_report(os.path.abspath(part.path))

        if self.bookmark is None:
            self.before(connection)
        connection.on_bookmark = keep
        command = remote.Command(self.args, client.project.name_of(os.getcwd()), self.bookmark)
        return int(connection.request_attached(command, take_part))
