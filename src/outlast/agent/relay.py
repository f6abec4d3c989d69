"""The far end of an SSH connection: it starts agents on this host, and mirrors their folders.

Agents do not depend on it, so a dropped connection harms no task. A frame is a JSON line and then `size` bytes.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator

from ..base import ownership, procs, records
from ..base.records import Json
from .layout import MARK, AgentFolder, python_command

GREETING = b"outlast-relay-1\n"
CHUNK = 1 << 18


def frame(header: Json, payload: bytes = b"") -> bytes:
    return json.dumps({**header, "size": len(payload)}).encode() + b"\n" + payload


def take_frames(buffer: bytearray) -> Iterator[tuple[Json, bytes]]:
    while (end := buffer.find(b"\n")) >= 0:
        header = json.loads(buffer[:end])
        if len(buffer) < end + 1 + header["size"]:
            return
        payload = bytes(buffer[end + 1 : end + 1 + header["size"]])
        del buffer[: end + 1 + header["size"]]
        yield header, payload


def write_at(path: str, offset: int, data: bytes, mode: int = 0o644) -> None:
    """By position, so that bytes sent twice across a reconnection do no harm."""
    records.make_folders(os.path.dirname(path))
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, mode)
    try:
        os.lseek(fd, offset, os.SEEK_SET)
        records.write_all(fd, data)
    finally:
        os.close(fd)


class Mirror:
    def __init__(self, folder: AgentFolder, sent: dict[str, int]) -> None:
        self.folder = folder
        self._sent = sent
        self._finished: set[str] = set()
        self.started: subprocess.Popen[bytes] | None = None

    def is_alive(self) -> bool:
        if self.started and self.started.poll() is None:
            return True
        return any(procs.is_alive(who) for who in records.Tail(self.folder.claim).read())

    def changes(self) -> Iterator[bytes]:
        """Outputs go before the reports that speak of them. Logs go last, a little at a time, to hold nothing up."""
        outbox_size = os.path.getsize(self.folder.outbox)
        if outbox_size > self._sent.get("outbox", 0):
            yield from self._outputs()
            yield from self._growth("short-tasks.log")
            yield from self._growth("outbox", outbox_size)
        for name in os.listdir(self.folder.path):
            if name.endswith((".log", ".txt")) and name[0] != ".":
                yield from self._growth(name, self._sent.get(name, 0) + 16 * CHUNK)

    def _outputs(self) -> Iterator[bytes]:
        top = os.path.dirname(self.folder.output("any"))
        for output in sorted(set(os.listdir(top)) - self._finished) if os.path.isdir(top) else ():
            self._finished.add(output)
            paths = [os.path.join(top, output)]
            for parent, folders, files in os.walk(paths[0], followlinks=True):
                paths += (os.path.join(parent, name) for name in folders + files)
            for path in paths:
                name = os.path.relpath(path, self.folder.path)
                yield frame({"t": "folder" if os.path.isdir(path) else "data", **self._about(name, 0)})
                yield from () if os.path.isdir(path) else self._growth(name)

    def _growth(self, name: str, up_to: int = 1 << 62) -> Iterator[bytes]:
        path, offset = os.path.join(self.folder.path, name), self._sent.get(name, 0)
        if not os.path.exists(path) or os.path.getsize(path) <= offset:
            return
        with open(path, "rb") as file:
            file.seek(offset)
            while data := file.read(min(CHUNK, up_to - offset)):
                yield frame({"t": "data", **self._about(name, offset)}, data)
                self._sent[name] = offset = offset + len(data)

    def _about(self, name: str, offset: int) -> Json:
        return {"agent": self.folder.name, "name": name, "offset": offset}


class Relay:
    def __init__(self, home: str, run_id: str) -> None:
        self._run_id = run_id
        self._agents = os.path.join(home, run_id, "agents")
        self._mirrors: dict[str, Mirror] = {}
        self._env = dict(os.environ)

    def run(self) -> None:
        records.write_all(1, b"\n" + GREETING)
        buffer, pause = bytearray(), 0.005
        while True:
            if select.select([0], [], [], pause)[0]:
                if not (data := os.read(0, CHUNK)):
                    return
                buffer += data
                for header, payload in take_frames(buffer):
                    self._obey(header, payload)
                pause = 0.005
            pause = 0.005 if self._send_changes() else min(pause * 1.3, 0.1)

    def _send_changes(self) -> bool:
        sent = False
        for name, mirror in list(self._mirrors.items()):
            is_over = not mirror.is_alive()
            changed = False
            for change in mirror.changes() if os.path.exists(mirror.folder.outbox) else ():
                records.write_all(1, change)
                sent = changed = True
            if is_over and not changed:
                ownership.kill_until_gone(lambda name=name: procs.marked(MARK, f"{self._run_id}/{name}/"))  # type: ignore[misc]
                records.write_all(1, frame({"t": "over", "agent": name}))
                del self._mirrors[name]
        return sent

    def _obey(self, header: Json, payload: bytes) -> None:
        if header["t"] == "env":
            self._env.update(header["values"])
            return
        folder = AgentFolder(os.path.join(self._agents, header["agent"]))
        if header["t"] == "data":
            write_at(os.path.join(folder.path, header["name"]), header["offset"], payload)
        elif header["t"] == "mirror":
            self._mirrors[folder.name] = mirror = Mirror(folder, header["have"])
            if header["start"] and not os.path.exists(folder.claim):
                mirror.started = self._start(folder)
        elif header["t"] == "kill":
            self._kill(folder)
        elif header["t"] == "forget":
            shutil.rmtree(folder.path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(self._agents)
                os.rmdir(os.path.dirname(self._agents))

    def _start(self, folder: AgentFolder) -> subprocess.Popen[bytes]:
        write_at(folder.outbox, 0, b"")
        argv = [*python_command(sys.executable, "outlast.agent.guardian"), folder.path]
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
    Relay(sys.argv[1], sys.argv[2]).run()
