"""One session over ssh, in which the laptop makes requests of a host."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable
from typing import Any

from ..backends.ssh.command import first_stage_command
from ..base.errors import NotFinishedError, OutlastError
from ..base.io.channel import Channel, ChannelClosedError
from ..base.io.records import Json
from ..base.text import last_lines, printable
from ..protocol import remote
from . import release
from .links import Login
from .ssh import Ssh, can_ask, login_options
from .terminal import Streams

INTERRUPTED = 130
SILENCE = 45.0  # after which a connection counts as lost. A shared one of ours has noticed that by then
_LOGIN_SECONDS, _INSTALL_SECONDS = 60.0, 300.0
_QUIET_LOGIN = 1.0  # a login that takes longer may be waiting for the user, so what ssh says is shown
_SSH_FAILED, _NOT_FOUND = 255, (126, 127)
_MOST_INTERRUPTS = 2  # that are passed on. One more ends this command, in case the connection is dead
_REFUSALS = re.compile("Permission denied|Too many authentication failures|Host key verification failed")

TakePart = Callable[[remote.FilePart, bytes], None]


class UnreachableError(OutlastError):
    """A host did not answer, as may pass."""


class _StoppedThere(KeyboardInterrupt):
    """The host has acted on a Ctrl-C."""


_ERRORS = {2: OutlastError, 3: NotFinishedError, INTERRUPTED: _StoppedThere}


class Connection:
    """Its methods raise ChannelClosedError if it is lost, and OutlastError if the host refuses."""

    def __init__(self, ssh: Ssh, host: str, streams: Streams) -> None:
        self._ssh, self.host, self._streams = ssh, host, streams
        self.channel = Channel(ssh.read_fd, ssh.write_fd, remote.decode, math.inf if can_ask() else _LOGIN_SECONDS)
        self.channel.listen()
        self.on_bookmark: Callable[[Json], None] = lambda _: None
        self.interrupts = 0
        self.welcome = remote.Welcome("", "", "")

    @classmethod
    def log_in(cls, login: Login, streams: Streams, is_checked: bool, avoids_users_master: bool = False) -> Connection:
        """`is_checked` is for a command that starts work, and so needs all of outlast's files to be there."""
        options = login_options(login.host, avoids_users_master)
        connection = cls(Ssh(first_stage_command(options, login.host, login.python)), login.host, streams)
        connection.start(release.first_program(login.dir, is_checked), login.python)
        return connection

    def start(self, program: bytes, python: str) -> None:
        try:
            with contextlib.suppress(ChannelClosedError):  # the reason may have arrived
                self.channel.write(program)
            message = self._first_message()
            self.channel.patience = _INSTALL_SECONDS
            if isinstance(message, remote.CodeWanted):
                code = release.archive()
                self.channel.write(b"%d\n%b" % (len(code), code))
                message, _ = self.channel.receive()
            if isinstance(message, remote.Failed):
                raise OutlastError(*(f"{self.host}: {problem}" for problem in message.problems))
        except ChannelClosedError:
            self.close()
            raise self._why_not_started(python) from None
        except BaseException:
            self.close(may_wait=False)
            raise
        assert isinstance(message, remote.Welcome)
        self.welcome, self.channel.patience = message, SILENCE
        self.channel.start_pinging()

    def _first_message(self) -> remote.Message:
        shown = 0
        while True:
            try:
                return self.channel.receive(_QUIET_LOGIN)[0]
            except TimeoutError:
                if self.channel.greeted.is_set():
                    self.channel.patience = _INSTALL_SECONDS
                elif can_ask():
                    shown += len(said := self._ssh.errors(shown))
                    self._streams.write(2, printable(said.decode(errors="replace")).encode())

    def _why_not_started(self, python: str) -> OutlastError:
        lines = last_lines(self._ssh.said, 2)
        said, other_python = "".join(lines[-1:]), "Give the site a `python` of 3.10 or newer, by its path there."
        if self.channel.fell_silent:
            return UnreachableError(f"{self.host} does not answer. Check that `ssh {self.host}` works.")
        if release.TOO_OLD in said:
            return OutlastError(f"{self.host}: {python} is {said.partition(release.TOO_OLD)[2]}. {other_python}")
        if self._ssh.exit_code in _NOT_FOUND:
            return OutlastError(f"{self.host}: {python} cannot be run ({said}). {other_python}")
        if self._ssh.exit_code != _SSH_FAILED and self._ssh.exit_code >= 0:
            return OutlastError(f"{self.host}: {python} could not start outlast ({said or 'it said nothing'}).")
        failure = f"ssh could not log in to {self.host} ({said.rstrip('.') or 'the connection closed'})."
        if not _REFUSALS.search(" ".join(lines)):
            return UnreachableError(f"{failure} Check that `ssh {self.host}` works.")
        if can_ask():
            return OutlastError(f"{failure} Check that `ssh {self.host}` works.")
        return OutlastError(
            f"{failure} There is no terminal for it to ask on. Type this in a terminal once, and later commands "
            "share that login."
        )

    def hello(self, login: Login, project: str, site: Json) -> None:
        looks = ("TERM", "COLORTERM", "NO_COLOR") if self._streams.terminal.ttys else ()
        env = {name: os.environ[name] for name in (*login.pass_env, *looks, "OUTLAST_DEBUG") if name in os.environ}
        self.request(remote.Hello(project, login.site_name, site, env, self._streams.terminal))

    def request(self, request: remote.Request, take_part: TakePart | None = None) -> Any:
        self.channel.send(request)
        return self.reply(take_part)

    def request_attached(self, request: remote.Request, take_part: TakePart | None = None) -> Any:
        """For one that has the use of the terminal. Ctrl-C is then the host's to act on."""
        with self._streams.attached(self.channel.send):
            self.channel.send(request)
            while True:
                try:
                    return self.reply(take_part)
                except _StoppedThere:
                    raise
                except KeyboardInterrupt:
                    self.interrupts += 1
                    if self.interrupts > _MOST_INTERRUPTS and not self._streams.terminal.is_interactive:
                        raise
                    self.channel.send(remote.Interrupt())

    def reply(self, take_part: TakePart | None = None) -> Any:
        while True:
            message, payload = self.channel.receive()
            if isinstance(message, remote.Done):
                return message.value
            if isinstance(message, remote.Failed):
                raise _ERRORS[message.code](*message.problems)
            if isinstance(message, remote.FilePart) and take_part:
                take_part(message, payload)
            else:
                self._take(message, payload)

    def _take(self, message: remote.Message, payload: bytes) -> None:
        if isinstance(message, remote.InputWanted):
            self.channel.send(remote.Input(), self._streams.read())
        elif isinstance(message, remote.Bookmark):
            self.on_bookmark(message.data)
        elif isinstance(message, remote.Output):
            try:
                self._streams.write(message.fd, payload)
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), message.fd)
                self.channel.send(remote.OutputClosed(message.fd))

    def close(self, may_wait: bool = True) -> None:
        self.channel.stop_sending()
        self._ssh.close(may_wait and not self.channel.fell_silent)
