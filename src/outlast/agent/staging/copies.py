"""Task folders and shard outputs for an SSH host that lacks them. The coordinator sends each when it is asked to."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
import threading
from collections import defaultdict
from pathlib import Path

from ...base.errors import OutlastError
from ...base.io.file_jobs import Note
from ...base.io.records import make_folders, replace_file
from ...base.io.removal import discard
from ...protocol.frames import FileRequest
from ...protocol.messages import StoreFile
from ...rundir.paths import UPLOAD_REQUEST, AgentFolder

DIR, OUTPUT = "dir", "output"  # the keys of paths in $OUTLAST_NEEDS


def paths_read_from_needs(programs: list[bytes]) -> set[str]:
    """The keys that these may use. What a task needs can be large, so it is copied only if it may be read."""
    if not any(b"OUTLAST_NEEDS" in text for text in programs):
        return set()
    return {key for key in (DIR, OUTPUT) if any(re.search(rb"\b%b\b" % key.encode(), text) for text in programs)}


class Copies:
    """Its methods wait for the coordinator, so they are called from a `FileJob`."""

    def __init__(self, folder: AgentFolder, run_folder: str, own_files: str, node: str) -> None:
        """`own_files` stands in for the run folder on this host, and is the same if the host sees that."""
        self._folder, self._run_folder, self._own_files, self._node = folder, run_folder, own_files, node
        self._locks = defaultdict[str, threading.Lock](threading.Lock)

    def here(self, path: str) -> str:
        """Where this host has, or would have, that part of the run folder."""
        return os.path.join(self._own_files, os.path.relpath(path, self._run_folder))

    def bring_progress(self, task_dir: str, hosts: list[str], note: Note) -> list[str]:
        """From the first of these that has the folder. Returns why others could not be asked, for the task's log."""
        folder, troubles = self.here(task_dir), []
        older = os.path.join(os.path.dirname(folder), f".{os.path.basename(folder)}.older")
        # Set aside first, so that it is not taken for the newest if this attempt ends before that has arrived.
        if hosts[0] != self._node and folder != task_dir and os.path.isdir(folder):
            shutil.rmtree(older, ignore_errors=True)
            os.rename(folder, older)
        for host in hosts:
            if host == self._node and os.path.isdir(folder):
                break
            try:
                if host != self._node:
                    self._bring(task_dir, host, note)
                    break
            except FileNotFoundError:
                pass
            except OSError as error:
                troubles.append(f"what an earlier attempt saved on {host} is left out: {error.strerror}")
        if os.path.isdir(older) and not os.path.isdir(folder):
            os.rename(older, folder)
        shutil.rmtree(older, ignore_errors=True)
        return troubles

    def bring_needs(self, needs: StoreFile, keys: set[str], note: Note) -> None:
        """What its lines have under these keys. Raises OSError if something cannot be had."""
        is_shared = self._own_files == self._run_folder
        for line, origin in zip(map(json.loads, needs.content.splitlines()), needs.origins):
            is_elsewhere = line["node"] != self._node and not (is_shared and origin.is_shared)
            if DIR in keys and line[DIR] and is_elsewhere:
                self._bring_once(line[DIR], "" if origin.is_shared else line["node"], origin.attempt, note)
            if OUTPUT in keys and OUTPUT in line and not is_shared:
                with contextlib.suppress(FileNotFoundError):  # a shard need not write one
                    self._bring_once(line[OUTPUT], "", origin.attempt, note)

    def with_own_paths(self, needs: str) -> str:
        """The content of $OUTLAST_NEEDS, as it is on this host."""
        lines = list(map(json.loads, needs.splitlines()))
        for line in lines:
            line.update({key: self.here(line[key]) for key in (DIR, OUTPUT) if line.get(key)})
        return "".join(json.dumps(line) + "\n" for line in lines)

    def _bring_once(self, path: str, host: str, attempt: int, note: Note) -> None:
        """A receipt tells the copy of that attempt's from what an earlier one has left here."""
        folder, name = os.path.split(self.here(path))
        receipt, lock = Path(folder, f".{name}.attempt"), self._locks[path]
        while not lock.acquire(timeout=1):
            note(path)
        try:
            if not (receipt.exists() and receipt.read_text() == str(attempt)):
                self._bring(path, host, note)
                replace_file(str(receipt), str(attempt).encode())
        finally:
            lock.release()

    def _bring(self, path: str, host: str, note: Note) -> None:
        from . import transfers  # slow to load, and most agents never need it

        upload, target = self._folder.upload(f"copy-{os.urandom(8).hex()}"), self.here(path)
        request = FileRequest(os.path.relpath(path, self._run_folder), host)
        make_folders(draft := upload + ".draft")
        replace_file(os.path.join(draft, UPLOAD_REQUEST), json.dumps(request.to_json()).encode())
        os.rename(draft, upload)  # which is the asking
        unpacked = os.path.join(os.path.dirname(target), f".{os.path.basename(upload)}")
        try:
            transfers.unpack_when_whole(upload, unpacked, lambda: note(path))
            note(target)
            if os.path.lexists(target):
                discard(target, unpacked)
            os.rename(os.path.join(unpacked, transfers.COPY), target)
        except OutlastError as error:
            code = errno.ENOENT if str(error) == transfers.NOWHERE.decode() else errno.EHOSTUNREACH
            raise OSError(code, str(error), f"{host}:{request.name}" if host else path) from None
        finally:
            for folder in (upload, unpacked):
                shutil.rmtree(folder, ignore_errors=True)
