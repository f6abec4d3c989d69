"""One SSH connection to one host: it carries the agent's code over, then mirrors the agents' folders."""

from __future__ import annotations

import contextlib
import os
import queue
import subprocess
import threading
from collections.abc import Callable
from typing import IO, NamedTuple

from ...agent.tools import relay
from ...base.io import records
from ...base.io.call_log import LoggedCall
from ...base.text import last_lines
from ...protocol import frames
from ...protocol.codec import ProtocolError
from ...protocol.plan import Site
from ...rundir.folder import RunFolder
from .command import bootstrap, ssh_command
from .shipping import ship

_ERROR_BYTES = 4096
_QUEUED_FRAMES, _PACE_SECONDS = 8, 0.005  # so that an upload neither fills our memory nor holds up the mail
_LAST_WORDS_SECONDS = 2.0


class LinkUp:
    """The relay has greeted us."""


class LinkDown(NamedTuple):
    """The connection is over. This is a link's last event."""

    why: str


class Link:
    """Its threads move bytes; what the coordinator must know arrives in `events`."""

    def __init__(self, site: Site, host: str, folder: RunFolder, wake: Callable[[], None]) -> None:
        self._site, self._folder = site, folder
        self._wake = wake
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._errors = b""
        self._wants: queue.SimpleQueue[frames.UploadWanted | None] = queue.SimpleQueue()
        self._is_closed = threading.Event()
        self._is_first_to_close = threading.Lock()  # the coordinator and the reading thread both do
        self.events: queue.SimpleQueue[LinkUp | LinkDown | frames.AgentOver] = queue.SimpleQueue()
        self.is_up = False
        self.sent: dict[str, int] = {}  # of each mirrored agent's inbox
        argv = ssh_command(site, host)
        self._call = LoggedCall(argv)
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            cwd=site.folder if os.path.isdir(site.folder) else None,
        )
        self._outgoing.put(bootstrap("relay", folder.id))
        self.send(frames.SetEnvironment({name: os.environ[name] for name in site.pass_env if name in os.environ}))
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True)
        self._error_reader.start()
        for work in (self._write, self._read, self._ship):
            threading.Thread(target=work, daemon=True).start()

    def send(self, frame: frames.Frame, payload: bytes = b"") -> None:
        self._outgoing.put(frames.pack(frame, payload))

    def close(self, patience: float = 0) -> None:
        self._is_closed.set()
        self._wants.put(None)
        self._outgoing.put(None)
        try:
            how = f"exited {self._process.wait(patience)}"
            self._error_reader.join(patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            how = "was killed"
        if self._is_first_to_close.acquire(blocking=False):
            self._call.ended(how, err=self._errors.decode(errors="replace"))

    def _write(self) -> None:
        stdin = _pipe(self._process.stdin)
        with contextlib.suppress(OSError), stdin:
            while (data := self._outgoing.get()) is not None:
                records.write_all(stdin.fileno(), data)

    def _ship(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            while wanted := self._wants.get():
                ship(self._site, self._folder, wanted, self._send_in_turn)

    def _send_in_turn(self, frame: frames.Frame, payload: bytes) -> None:
        while self._outgoing.qsize() > _QUEUED_FRAMES and not self._is_closed.wait(_PACE_SECONDS):
            pass
        if self._is_closed.is_set():
            raise BrokenPipeError
        self.send(frame, payload)

    def _read_errors(self) -> None:
        with _pipe(self._process.stderr) as stderr:
            while data := stderr.read(_ERROR_BYTES):
                self._errors = (self._errors + data)[-_ERROR_BYTES:]

    def _read(self) -> None:
        buffer, greeted, trouble = bytearray(), False, ""
        try:
            with _pipe(self._process.stdout) as stdout:
                while data := stdout.read(1 << 20):
                    buffer += data
                    if not greeted and frames.GREETING in buffer:  # whatever came before is a login banner
                        buffer, greeted = buffer.partition(frames.GREETING)[2], True
                        self.events.put(LinkUp())
                    if greeted:
                        for frame, payload in frames.unpack(buffer):
                            self._take(frame, payload)
                    self._wake()
        except (OSError, ValueError, ProtocolError) as error:
            trouble = str(error)
        self.close(patience=_LAST_WORDS_SECONDS)
        said = last_lines(self._errors, 1)
        self.events.put(LinkDown(trouble or "".join(said) or "the connection closed"))
        self._wake()

    def _take(self, frame: frames.Frame, payload: bytes) -> None:
        if isinstance(frame, frames.AgentOver):
            self.events.put(frame)
        elif isinstance(frame, frames.UploadWanted):
            self._wants.put(frame)
        elif isinstance(frame, frames.FolderMade):
            records.make_folders(self._path_of(frame.agent, frame.name))
        elif isinstance(frame, frames.FileData):
            relay.write_file_part(self._path_of(frame.agent, frame.name), frame.offset, payload)

    def _path_of(self, agent: str, name: str) -> str:
        if agent not in self.sent or os.path.isabs(name) or ".." in name.split("/"):
            raise ValueError(f"the host sent a file that is not its agent's: {name!r}")
        folder = self._folder.agent(agent)
        os.stat(folder.path)  # so that a run which was deleted is not brought back
        return os.path.join(folder.path, name)


def _pipe(stream: IO[bytes] | None) -> IO[bytes]:
    assert stream is not None
    return stream
