"""Work on a login node that goes on over a new connection when one is lost."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from ..base.backoff import exponential
from ..base.errors import NotFinishedError, OutlastError
from ..base.io.channel import ChannelClosedError
from ..base.io.records import Json
from ..base.text import duration
from ..report.progress import say
from .connection import Connection, UnreachableError
from .links import Login, Project
from .terminal import Streams

T = TypeVar("T")

PATIENCE_TO_WATCH, PATIENCE_TO_ASK = 24 * 3600.0, 30.0  # for a command that follows a run, and for one that does not
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_STEADY_AFTER = 30.0  # seconds, after which a connection has shown that the trouble is over
_UNHARMED = "The run is not affected: `outlast status` shows where it stands, and `outlast cancel` stops it."


class Client:
    """For one command. `site` has the keys to hand over, if the command may start work."""

    def __init__(self, project: Project, login: Login, streams: Streams, site: Json | None = None) -> None:
        self.project, self.login, self.streams, self._site = project, login, streams, site or {}
        self._has_connected = self._avoids_users_master = False

    def do(self, work: Callable[[Connection], T], patience: float, may_repeat: Callable[[], bool] = lambda: True) -> T:
        """`work` starts again on each new connection, for as long as it `may_repeat`.

        `patience` is counted in the pauses between tries, so time with the lid closed does not use it up.
        """
        waited, tries = 0.0, 0
        while True:
            began = time.monotonic()
            try:
                return self._try(work, is_again=tries > 0)
            except UnreachableError as error:
                if not self._has_connected:
                    raise
                why = str(error)
            except ChannelClosedError:
                why = f"The connection to {self.login.host} was lost."
                self.streams.after_a_loss()
                if not may_repeat():
                    raise NotFinishedError(f"{why} Type the command again. {_UNHARMED}") from None
                if time.monotonic() - began > _STEADY_AFTER:
                    waited, tries = 0.0, 0
                say(f"{why} Trying again for up to {duration(patience)}. The run is not affected.")
            if waited > patience:
                raise NotFinishedError(why, _UNHARMED)
            self._pause(pause := exponential(_FIRST_PAUSE, tries, _LONGEST_PAUSE))
            waited, tries = waited + pause, tries + 1

    def _try(self, work: Callable[[Connection], T], is_again: bool) -> T:
        try:
            connection = Connection.log_in(self.login, self.streams, bool(self._site), self._avoids_users_master)
        except OutlastError as error:
            if is_again and not isinstance(error, UnreachableError):  # as when a password cannot be asked for
                raise NotFinishedError(*error.problems, _UNHARMED) from None
            raise
        self._has_connected = True
        if is_again:
            say(f"Connected again, to {connection.welcome.node}.")
        try:
            connection.hello(self.login, self.project.name, self._site)
            return work(connection)
        except ChannelClosedError:
            self._avoids_users_master |= connection.channel.fell_silent  # that may never notice
            if connection.interrupts:
                say(f"The connection to {self.login.host} was lost, so Ctrl-C may not have arrived. {_UNHARMED}")
                raise KeyboardInterrupt from None
            raise
        finally:
            connection.close()

    def _pause(self, seconds: float) -> None:
        try:
            time.sleep(seconds)
        except KeyboardInterrupt:
            say(f"No longer trying to reach {self.login.host}. {_UNHARMED}")
            raise
