"""Every path in a run folder."""

from __future__ import annotations

import contextlib
import os

from ..base import records
from ..base.errors import OutlastError, did_you_mean
from ..base.taskid import file_name
from .paths import AgentFolder

FORMAT = 1
DEFAULT_PARENT = ".outlast"
_OWN_NAMES = {"agents", "journal", "leases", "requests", "run.json"}


class RunFolder:
    """A run's paths, and its id once it is opened. The folder itself may be read-only."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.marker = self._at("run.json")
        self.journal = self._at("journal")
        self.leases = self._at("leases")
        self.requests = self._at("requests")
        self.summary = self._at("summary.json")
        self.coordinator_log = self._at("coordinator.log")
        self.calls_log = self._at("calls.log")
        self.reserve = self._at("reserve")
        self.id = ""

    @classmethod
    def create(cls, path: str) -> RunFolder:
        """Open the run, making it first if need be. Safe when several do so at once."""
        folder = cls(path)
        if not os.path.exists(folder.marker):
            names = os.listdir(folder.path) if os.path.isdir(folder.path) else []
            if any(name not in _OWN_NAMES and name[0] != "." for name in names) and not os.path.exists(folder.marker):
                raise OutlastError(f"{path} holds other files and is not a run. Give --dir a new or empty folder.")
            for part in (folder.journal, folder.leases, folder.requests, folder._at("agents")):
                records.make_folders(part)
            os.chmod(folder.path, os.stat(folder.path).st_mode & ~0o022)
            # These exist from the start, since a network filesystem remembers a name that was once missing.
            os.close(os.open(os.path.join(folder.leases, "latest"), os.O_WRONLY | os.O_CREAT, 0o644))
            records.replace_file(folder._at(".gitignore"), b"*\n")
            draft = folder._at(f".{os.urandom(6).hex()}")
            records.replace_file(draft, records.encode({"format": FORMAT, "id": os.urandom(5).hex()}))
            try:
                with contextlib.suppress(FileExistsError):
                    os.link(draft, folder.marker)
            finally:
                os.unlink(draft)
        return cls.open(path)

    @classmethod
    def open(cls, path: str) -> RunFolder:
        folder = cls(path)
        try:
            with open(folder.marker, "rb") as file:
                marker = records.decode(file.read().rstrip(b"\n"))
        except (FileNotFoundError, NotADirectoryError):
            parent, name = os.path.split(folder.path)
            runs = [os.path.basename(run) for run in _runs_in(parent)]
            hint = did_you_mean(name, runs) if runs else "Start one with `outlast run RECIPE`."
            raise OutlastError(f"There is no run in {path}. {hint}") from None
        except ValueError:
            raise OutlastError(f"{folder.marker}:1: this file is damaged. Restore it from a backup.") from None
        if marker["format"] > FORMAT:
            raise OutlastError(f"{path} has format {marker['format']}, from a newer outlast. Upgrade to open it.")
        folder.id = marker["id"]
        return folder

    @classmethod
    def newest(cls) -> RunFolder:
        runs = _runs_in(DEFAULT_PARENT)
        if not runs:
            raise OutlastError(
                f"There is no run in ./{DEFAULT_PARENT}. Start one with `outlast run RECIPE`, or name one with --dir."
            )
        return cls.open(max(runs, key=lambda run: os.stat(os.path.join(run, "leases")).st_mtime_ns))

    @property
    def shown(self) -> str:
        relative = os.path.relpath(self.path)
        return self.path if relative.startswith("..") else relative

    def segment(self, lease: int) -> str:
        return os.path.join(self.journal, f"{lease}.jsonl")

    def agent(self, name: str) -> AgentFolder:
        return AgentFolder(self._at("agents", name))

    def task_dir(self, task_id: str, generation: int) -> str:
        return self._at("tasks", file_name(task_id) + (f".{generation + 1}" if generation else ""))

    def output(self, name: str) -> str:
        return self._at("outputs", name)

    def input(self, name: str) -> str:
        """A file that the coordinator or a Python program wrote for tasks to read."""
        return self._at("inputs", name)

    def _at(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)


def _runs_in(parent: str) -> list[str]:
    try:
        paths = [os.path.join(parent, name) for name in os.listdir(parent)]
    except OSError:
        return []
    return [path for path in paths if os.path.exists(os.path.join(path, "run.json"))]
