"""The far end of an SSH connection: it starts agents on this host, and mirrors their folders.

Agents do not depend on it, so a dropped connection harms no task.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ...base.backoff import WHEN_WORK_WAITS, Backoff
from ...base.io import records
from ...base.process import ownership, procs
from ...protocol import frames
from ...protocol.frames import Frame, pack
from ...protocol.programs import MARK, agent_command
from ...rundir.paths import UPLOAD, UPLOAD_END, UPLOAD_REQUEST, AgentFolder, scratch_folder
from ..launch import containers

CHUNK = 1 << 18
LOG_BYTES_AT_ONCE = 16 * CHUNK
_HEARTBEAT_BYTES = 256  # at most, with its frame; a heartbeat alone is no reason to look more often
PROBE_EVERY, PROBE_BYTES = 5.0, 1 << 16
_QUICKEST, _SLOWEST = 0.005, 0.5  # between polls of the folders


def write_file_part(path: str, offset: int, data: bytes) -> None:
    """By position, so that bytes sent twice across a reconnection do no harm."""
    records.make_folders(os.path.dirname(path))
    records.write_at(path, offset, data)


class Mirror:
    """Turns what an agent's folder gains into frames."""

    def __init__(self, folder: AgentFolder, sent: dict[str, int]) -> None:
        self.folder = folder
        self._sent = sent
        self._finished: set[str] = set()
        self._asked: set[str] = set()
        self.started: subprocess.Popen[bytes] | None = None

    def is_alive(self) -> bool:
        if self.started and self.started.poll() is None:
            return True
        return any(procs.is_alive(who) for who in records.Tail(self.folder.claim).read())

    def changes(self) -> Iterator[bytes]:
        """Outputs go before the reports that speak of them. Logs go last, a little at a time, to hold nothing up."""
        if not os.path.exists(self.folder.outbox):
            return
        yield from self._wants()
        outbox_size = os.path.getsize(self.folder.outbox)
        if outbox_size > self._sent.get("outbox", 0):
            yield from self._outputs()
            yield from self._growth("short-tasks.log")
            yield from self._growth("outbox", outbox_size)
        for name in os.listdir(self.folder.path):
            if name.endswith((".log", ".txt")) and name[0] != ".":
                yield from self._growth(name, self._sent.get(name, 0) + LOG_BYTES_AT_ONCE)

    def _wants(self) -> Iterator[bytes]:
        """Asked again over each new connection, until the upload is whole."""
        with contextlib.suppress(FileNotFoundError):
            uploads = {name for name in os.listdir(self.folder.work) if name.endswith(UPLOAD)}
            for name in sorted(uploads - self._asked):
                upload = Path(self.folder.work, name)
                if not (upload / UPLOAD_END).exists():
                    request = (upload / UPLOAD_REQUEST).read_text() if (upload / UPLOAD_REQUEST).exists() else ""
                    yield pack(frames.UploadWanted(self.folder.name, name.removesuffix(UPLOAD), request))
            self._asked |= uploads

    def _outputs(self) -> Iterator[bytes]:
        top = os.path.dirname(self.folder.output("any"))
        if not os.path.isdir(top):
            return
        for output in sorted(set(os.listdir(top)) - self._finished):
            self._finished.add(output)
            paths = [os.path.join(top, output)]
            for parent, folders, files in os.walk(paths[0], followlinks=True):
                paths += (os.path.join(parent, name) for name in folders + files)
            for path in paths:
                name = os.path.relpath(path, self.folder.path)
                if os.path.isdir(path):
                    yield pack(frames.FolderMade(self.folder.name, name))
                else:
                    yield pack(frames.FileData(self.folder.name, name, 0))  # it may be empty
                    yield from self._growth(name)

    def _growth(self, name: str, up_to: int = 1 << 62) -> Iterator[bytes]:
        path, offset = os.path.join(self.folder.path, name), self._sent.get(name, 0)
        if not os.path.exists(path) or os.path.getsize(path) <= offset:
            return
        with open(path, "rb") as file:
            file.seek(offset)
            while data := file.read(min(CHUNK, up_to - offset)):
                yield pack(frames.FileData(self.folder.name, name, offset), data)
                self._sent[name] = offset = offset + len(data)


class Relay:
    """Serves one connection, and ends with it."""

    def __init__(self, home: str, run_id: str) -> None:
        self._run_id = run_id
        self._agents = os.path.join(home, run_id, "agents")
        self._mirrors: dict[str, Mirror] = {}
        self._env = dict(os.environ)
        self._probe, self._next_probe = os.path.join(home, f".probe-{os.urandom(4).hex()}"), 0.0

    def run(self) -> None:
        self._probe_disk()
        records.write_all(1, b"\n" + frames.GREETING)
        buffer, polls = bytearray(), Backoff(time.monotonic(), _QUICKEST, _SLOWEST)
        while True:
            if self._mirrors:
                self._probe_disk()
            if select.select([0], [], [], polls.pause(time.monotonic(), WHEN_WORK_WAITS))[0]:
                if not (data := os.read(0, CHUNK)):
                    return
                buffer += data
                for frame, payload in frames.unpack(buffer):
                    self._obey(frame, payload)
                polls.reset(time.monotonic())
            if self._send_changes() > _HEARTBEAT_BYTES:
                polls.reset(time.monotonic())

    def _probe_disk(self) -> None:
        """An agent that cannot write is only silent. Ending the connection is how the user comes to hear why."""
        if time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + PROBE_EVERY
            records.make_folders(os.path.dirname(self._probe))
            records.replace_file(self._probe, bytes(PROBE_BYTES))
            os.unlink(self._probe)

    def _send_changes(self) -> int:
        """How many bytes they came to."""
        sent = 0
        for mirror in list(self._mirrors.values()):
            is_over = not mirror.is_alive()
            changed = False
            for change in mirror.changes():
                records.write_all(1, change)
                sent, changed = sent + len(change), True
            if is_over and not changed:
                self._finish(mirror.folder.name)
        return sent

    def _finish(self, agent: str) -> None:
        ownership.kill_until_gone(lambda: procs.marked(MARK, f"{self._run_id}/{agent}/"))
        containers.remove_all(scratch_folder(self._run_id, agent))
        records.write_all(1, pack(frames.AgentOver(agent)))
        del self._mirrors[agent]

    def _obey(self, frame: Frame, payload: bytes) -> None:
        if isinstance(frame, frames.SetEnvironment):
            self._env.update(frame.values)
            return
        folder = AgentFolder(os.path.join(self._agents, frame.agent))
        if isinstance(frame, frames.FileData):
            write_file_part(os.path.join(folder.path, frame.name), frame.offset, payload)
        elif isinstance(frame, frames.MirrorAgent):
            self._mirrors[folder.name] = mirror = Mirror(folder, frame.have)
            if frame.start and not os.path.exists(folder.claim):
                mirror.started = self._start(folder)
        elif isinstance(frame, frames.KillAgent):
            self._kill(folder)
        elif isinstance(frame, frames.ForgetAgent):
            shutil.rmtree(folder.path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(self._agents)
                os.rmdir(os.path.dirname(self._agents))

    def _start(self, folder: AgentFolder) -> subprocess.Popen[bytes]:
        write_file_part(folder.outbox, 0, b"")
        argv = [*agent_command(sys.executable), folder.path]
        with open(folder.console, "ab") as console:
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console, env=self._env, start_new_session=True
            )

    @staticmethod
    def _kill(folder: AgentFolder) -> None:
        for who in records.Tail(folder.claim).read():
            ownership.end_agent_of(who)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        Relay(sys.argv[1], sys.argv[2]).run()
    except OSError as error:
        sys.exit(f"it cannot use {sys.argv[1]}: {error.strerror}")
