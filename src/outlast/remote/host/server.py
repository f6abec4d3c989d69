"""Answers a laptop's requests, until its connection ends."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ...agent.staging import file_server
from ...base.errors import NotFinishedError, OutlastError, is_disk_full
from ...base.io.channel import Channel, ChannelClosedError
from ...base.io.records import Json
from ...base.process import ownership, procs
from ...protocol import remote
from ...rundir.project_copy import ProjectCopy
from .. import links
from .laptop import Laptop
from .streams import HostStreams

if TYPE_CHECKING:
    from .updating import Updater

_SILENCE = 60.0  # after which the laptop counts as gone


class Interface(NamedTuple):
    """The layers above this one, which a laptop's requests reach."""

    command: Callable[[list[str], Laptop], int]
    query: Callable[[str, str, Json], object]


def serve(root: str, interface: Interface) -> None:
    with contextlib.suppress(PermissionError):  # it leads a session already
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # sshd may have been started with these ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    channel = Channel(os.dup(0), os.dup(1), remote.decode, _SILENCE)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(ChannelClosedError):
        _Server(ProjectCopy(root), channel, interface).serve()


class _Server:
    """A request that fails is the last."""

    def __init__(self, copy: ProjectCopy, channel: Channel[remote.Message], interface: Interface) -> None:
        self._copy, self._channel, self._interface = copy, channel, interface
        self._project = ""
        self._request: remote.Message | None = None  # that is being carried out
        self._streams: HostStreams | None = None
        self._updater: Updater | None = None

    def serve(self) -> None:
        os.chdir(self._copy.root)
        self._channel.greeted.set()
        self._channel.listen(self._intercept, self._hang_up)
        self._channel.send(remote.Welcome(self._copy.root, sys.version.split()[0], procs.host_name()))
        self._channel.start_pinging()
        try:
            while isinstance(reply := self._reply_to(self._channel.receive()[0]), remote.Done):
                self._channel.send(reply)
            self._channel.send(reply)
        finally:
            if self._updater:
                self._updater.release()

    def _intercept(self, message: remote.Message, payload: bytes) -> bool:
        if isinstance(message, remote.Interrupt):
            if self._request:
                ownership.signal_own_group(signal.SIGINT)
            return True
        return bool(self._streams and self._streams.take(message, payload))

    def _hang_up(self) -> None:
        """As a terminal does that is closed, but what changes the copy may finish. A coordinator is out of reach."""
        if self._request and not isinstance(self._request, remote.Update | remote.Prepare):
            ownership.signal_own_group(signal.SIGHUP)

    def _reply_to(self, request: remote.Message) -> remote.Done | remote.Failed:
        reply: remote.Done | remote.Failed
        try:
            self._request = request
            reply = remote.Done(self._carry_out(request))
        except OutlastError as error:
            reply = remote.Failed(list(error.problems), 3 if isinstance(error, NotFinishedError) else 2)
        except OSError as error:
            reply = remote.Failed([self._describe(error)], 2)
        except KeyboardInterrupt:
            reply = remote.Failed([], 130)
        except ChannelClosedError:
            raise
        except Exception:  # a bug of ours, which another connection would only meet again
            import traceback

            reply = remote.Failed([traceback.format_exc()], 2)
        self._request = None
        if self._streams:
            self._streams.flush()
        return reply

    def _describe(self, error: OSError) -> str:
        if is_disk_full(error):
            return (
                f"{procs.host_name()}: there is no room left in {self._copy.root} ({error.strerror}). Free some space "
                "there, send less, or give the site another `dir`."
            )
        return f"{procs.host_name()}: {error.filename or self._copy.root}: {error.strerror}."

    def _carry_out(self, request: remote.Message) -> object:
        if isinstance(request, remote.Hello):
            self._greet(request)
            return None
        if isinstance(request, remote.Command):
            return self._run_command(request)
        if isinstance(request, remote.Query):
            return self._interface.query(request.run, request.name, request.arguments)
        if isinstance(request, remote.ListProducts):
            from ..fetching.products import products_of_a_copy

            return products_of_a_copy(self._copy.root, request).to_json()
        if isinstance(request, remote.ListFiles):
            return file_server.list_files(request.products).to_json()
        if isinstance(request, remote.ReadFiles):
            file_server.send_files(self._channel, request.files)
            return None
        from .updating import Updater

        self._updater = self._updater or Updater(self._copy, self._project, self._channel)
        return self._updater.carry_out(request)

    def _greet(self, hello: remote.Hello) -> None:
        root, source = self._copy.root, self._copy.source()
        if os.path.isdir(os.path.join(root, links.NOTES)):
            raise OutlastError(
                f"`dir` is {root}, which is itself a project that is sent elsewhere. Name another folder."
            )
        if source and source.project != hello.project:
            raise OutlastError(
                f"{root} holds another project, which was sent from {source.project}. Give this one's site another "
                f"`dir`. If it is the same project, delete {self._copy.at('source')} on the cluster."
            )
        self._project = hello.project
        os.environ.update(hello.env)
        if hello.site:
            self._copy.write("sites", self._copy.sites() | {hello.site_name: hello.site})
        self._streams = HostStreams(self._channel, hello.terminal)

    def _run_command(self, command: remote.Command) -> int:
        assert self._streams
        folder = os.environ["PWD"] = os.path.normpath(os.path.join(self._copy.root, command.cwd))
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chdir(folder)
        return self._interface.command(command.args, Laptop(self._channel, self._streams, command.bookmark))
