"""A run folder: its paths, its id, and how it is made and found."""

import contextlib
import os
from typing import NamedTuple, Optional

from ..base.errors import OutlastError, did_you_mean
from ..base.io import records
from ..base.structs import struct
from ..base.taskid import file_name
from ..protocol.codec import Record
from . import lease
from .paths import AgentFolder

FORMAT = 3
TRIAL_SUFFIX = "-trial"  # of the name of a run with --limit
DEFAULT_PARENT = ".outlast"
_OWN_NAMES = {"agents", "journal", "leases", "requests", "run.json"}


class _Home(NamedTuple):
    """Where a run folder was when it got its id."""

    path: str
    real_path: str
    inode: int


@struct
class _Marker(Record):
    """What `run.json` holds."""

    format: int
    id: str
    home: Optional[_Home] = None
    inherited: int = 0


def _derived_id(old: str, home: _Home) -> str:
    """Not random, so that commands which start at the same moment agree."""
    import hashlib

    return hashlib.sha256(repr((old, home.real_path, home.inode)).encode(errors="replace")).hexdigest()[:10]


class RunFolder:
    """A run's paths, and its id once it is opened. The folder itself may be read-only."""

    def __init__(self, path: str) -> None:
        self.id = ""
        self.inherited = 0  # in a copy of another run: the last lease that was that run's
        self.point_at(path)

    def point_at(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.marker = self._at("run.json")
        self.journal = self._at("journal")
        self.leases = self._at("leases")
        self.requests = self._at("requests")
        self.summary = self._at("summary.json")
        self.snapshot = self._at("snapshot")
        self.coordinator_log = self._at("coordinator.log")
        self.calls_log = self._at("calls.log")
        self.live_metrics = self._at("live.json")
        self.tasks = self._at("tasks")
        self.notices = self._at("notices")
        self.reserve = self._at("reserve")
        self.cache = self._at("cache")  # of what only a live run needs
        self._salt = self._at("salt")

    @classmethod
    def create(cls, path: str) -> "RunFolder":
        """Open the run, making it first if need be. Safe when several do so at once."""
        folder = cls(path)
        if not os.path.exists(folder.marker):
            names = os.listdir(folder.path) if os.path.isdir(folder.path) else []
            has_others = any(name not in _OWN_NAMES and name[0] != "." for name in names)
            if has_others and not os.path.exists(folder.marker):  # another command may have made the run meanwhile
                raise OutlastError(f"{path} holds other files and is not a run. Give --dir a new or empty folder.")
            records.make_folders(folder.path)
            # It will hold scripts and settings, which may hold secrets. Its owner can open it up, and that is left so.
            os.chmod(folder.path, os.stat(folder.path).st_mode & ~0o077)
            for part in (folder.journal, folder.leases, folder.requests, folder._at("agents")):
                records.make_folders(part)
            # These exist from the start, since a network filesystem remembers a name that was once missing.
            os.close(os.open(os.path.join(folder.leases, "latest"), os.O_WRONLY | os.O_CREAT, 0o644))
            records.replace_file(folder._at(".gitignore"), b"*\n")
            marker = _Marker(FORMAT, os.urandom(5).hex(), folder._home())
            folder._write_once(folder.marker, records.encode(marker.to_json()), 0o644)
        return cls.open(path)

    def salt(self, may_write: bool) -> Optional[bytes]:
        """For the digests of variables. Only the owner can read it, so others cannot test a guess against those."""
        if may_write and not os.path.exists(self._salt):
            self._write_once(self._salt, os.urandom(16).hex().encode(), 0o600)
        try:
            return records.read_file(self._salt)
        except (FileNotFoundError, PermissionError):
            return None

    def check_is_private(self) -> None:
        """Before anything in it is unpickled, which would run whatever code its writer chose."""
        parts = (self.path, self.journal, self._at("agents"), self.output(""), self.input(""))
        segments = [os.path.join(self.journal, name) for name in os.listdir(self.journal)]
        for path in filter(os.path.exists, (*parts, *segments)):
            status, shown = os.stat(path), os.path.normpath(path)
            if status.st_uid != os.geteuid():
                raise OutlastError(
                    f"{shown} is another user's, so its results are not safe to load. Give another `dir`."
                )
            if status.st_mode & 0o022:
                raise OutlastError(
                    f"Other users can write to {shown}, so its results are not safe to load. Give another `dir`; or, "
                    f"if you trust them, run `chmod -R go-w` on {self.shown}."
                )

    def _write_once(self, path: str, data: bytes, mode: int) -> None:
        """Of several that do so at once, the first wins."""
        draft = self._at(f".{os.urandom(6).hex()}")
        records.replace_file(draft, data, mode)
        try:
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        finally:
            os.unlink(draft)

    @classmethod
    def open(cls, path: str) -> "RunFolder":
        folder = cls(path)
        marker = folder._as_copy(folder._read_marker(path))
        folder.id, folder.inherited = marker.id, marker.inherited
        return folder

    def settle(self) -> None:
        """Before a run starts here. A folder that is not where it was gets an id of its own, if that does no harm.

        The id is in the names of its jobs and on its processes, so two folders that share one would end each other's.
        """
        stored, home = self._read_marker(self.path), self._home()
        if stored.home != home:
            marker = self._as_copy(stored)
            if marker is stored and lease.Watcher(self.leases).look() is lease.LeaseState.ENDED:
                marker = _Marker(stored.format, _derived_id(stored.id, home), home, stored.inherited)
            if marker is not stored:
                records.replace_file(self.marker, records.encode(marker.to_json()))
        settled = RunFolder.open(self.path)
        self.id, self.inherited = settled.id, settled.inherited

    def _read_marker(self, shown: str) -> _Marker:
        try:
            data = records.decode(records.read_file(self.marker).rstrip(b"\n"))
        except (FileNotFoundError, NotADirectoryError):
            parent, name = os.path.split(self.path)
            runs = [os.path.basename(run) for run in _runs_in(parent)]
            hint = did_you_mean(name, runs) if runs else "Start one with `outlast run RECIPE`."
            raise OutlastError(f"There is no run in {shown}. {hint}") from None
        except ValueError:
            raise OutlastError(f"{self.marker}:1: this file is damaged. Restore it from a backup.") from None
        if data["format"] > FORMAT:
            raise OutlastError(f"{shown} has format {data['format']}, from a newer outlast. Upgrade to open it.")
        return _Marker.from_json(data)

    def _home(self) -> _Home:
        return _Home(self.path, os.path.realpath(self.path), os.stat(self.path).st_ino)

    def _as_copy(self, marker: _Marker) -> _Marker:
        """A marker with an id of its own, if this folder is a copy. Otherwise the one that is given.

        A move keeps the inode, and so does another mount. Where inodes change by themselves, the path stays.
        """
        if marker.home is None or marker.home.path == self.path:
            return marker
        home = self._home()
        if home.real_path == marker.home.real_path or home.inode == marker.home.inode:
            return marker
        return _Marker(marker.format, _derived_id(marker.id, home), home, lease.latest(self.leases))

    @classmethod
    def newest(cls) -> "RunFolder":
        runs = _runs_in(nearest_parent())
        if not runs:
            raise OutlastError(
                f"There is no run in ./{DEFAULT_PARENT}. Start one with `outlast run RECIPE`, or name one with --dir."
            )
        runs = list(set(runs) - {run + TRIAL_SUFFIX for run in runs})  # a trial never hides its real run
        return cls.open(max(sorted(runs), key=lambda run: os.stat(os.path.join(run, "leases")).st_mtime_ns))

    @classmethod
    def all_here(cls) -> list["RunFolder"]:
        """Those that can be opened."""
        runs = []
        for path in sorted(_runs_in(nearest_parent())):
            with contextlib.suppress(OutlastError, OSError):
                runs.append(cls.open(path))
        return runs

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

    def partial(self, name: str) -> str:
        """For a merge that lacks some shards."""
        return self._at("partial", name)

    def input(self, name: str) -> str:
        """A file that the coordinator or a Python program wrote for tasks to read."""
        return self._at("inputs", name)

    def resubmissions(self, task: int) -> str:
        """What a batch script that has submitted itself again passes on, in a file for each attempt."""
        return self.input(f"resubmitted-{task}")

    def calls(self, session: str) -> str:
        """Those that an `Executor` has submitted, end to end."""
        return self.input(f"calls-{session}")

    def rejects(self, stage: str) -> str:
        return self._at("rejects", f"{stage}.jsonl")

    def code(self, digest: str) -> str:
        """One version of the recipe's `code`."""
        return self._at("code", digest)

    def upload_order(self, task: int) -> str:
        """What to send to an SSH host that asks for this task's shard."""
        return os.path.join(self.cache, f"piece-{task}.json")

    def strangers(self) -> list[str]:
        """What lies at its top, and is not ours."""
        ours = {*vars(self).values(), *map(self._at, ("agents", "outputs", "inputs", "code", "rejects", "partial"))}
        paths = (self._at(name) for name in sorted(os.listdir(self.path)) if name[0] != ".")
        return [path for path in paths if path not in ours]

    def _at(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)


def nearest_parent() -> str:
    """The `.outlast` to look in for runs: the one here, or else the nearest above that has any and is this user's."""
    folder = os.getcwd()
    if _runs_in(DEFAULT_PARENT):
        return DEFAULT_PARENT
    while folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
        parent = os.path.join(folder, DEFAULT_PARENT)
        if _runs_in(parent) and os.stat(parent).st_uid == os.getuid():
            return parent
    return DEFAULT_PARENT


def _runs_in(parent: str) -> list[str]:
    try:
        paths = [os.path.join(parent, name) for name in os.listdir(parent)]
    except OSError:
        return []
    return [path for path in paths if os.path.exists(os.path.join(path, "run.json"))]
