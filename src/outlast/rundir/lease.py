"""Who coordinates a run. Leases are numbered, and the highest number owns the run.

`leases/N` is made with link(), which only one contender can do, and then holds its owner's heartbeat.
`leases/latest` is N bytes long. It exists so that nobody has to look for a new name, which a network filesystem
may hide for a minute.
"""

import contextlib
import os
import threading
from typing import Optional

from ..base.clock import SYSTEM_CLOCK, Clock
from ..base.io import records
from ..base.process import procs
from ..base.process.procs import Identity
from ..base.structs import struct
from ..protocol.codec import Code, Record

BEAT_SECONDS = 1.0
UNREADABLE_SECONDS = 10.0  # after which a lease that cannot be read counts as vacant
MAX_MESSAGE = 500
_SIZE = 8192  # fixed, so that it can be rewritten on a full disk
_READ_TRIES = 3  # a read can meet a rewrite halfway


class LeaseState(Code):
    """Whether the run has a coordinator. A vacant lease is there to be taken over, and an ended one is not."""

    LIVE = "live"
    VACANT = "vacant"
    ENDED = "ended"


@struct
class LeaseContent(Record):
    """What a lease's owner last wrote in it."""

    owner: Identity
    state: LeaseState
    beat: int
    timeout: float  # the silence after which others may take over
    at: float
    message: str = ""  # what it waits for, or its last word, when the journal cannot be written
    failed: bool = False  # it ended before it could begin the run
    has_journal: bool = False  # its segment is on disk. Nothing is acted on before this is written


def latest(folder: str) -> int:
    try:
        return len(records.read_file(os.path.join(folder, "latest")))
    except FileNotFoundError:
        return 0


def read(folder: str, number: int) -> Optional[LeaseContent]:
    for _ in range(_READ_TRIES):
        if found := records.Tail(os.path.join(folder, str(number))).read():
            return LeaseContent.from_json(found[0])
    return None


class Lease:
    """A lease that this process took. It is held until a higher number exists."""

    def __init__(self, folder: str, number: int, content: LeaseContent, clock: Clock) -> None:
        self._folder = folder
        self._clock = clock
        self.number = number
        self.content = content
        self._fd: Optional[int] = None
        self._writing = threading.Lock()  # a thread beats

    @classmethod
    def acquire(
        cls, folder: str, after: int, timeout: float, owner: Identity, clock: Clock = SYSTEM_CLOCK
    ) -> Optional["Lease"]:
        """Take the lease that follows number `after`, unless someone else has."""
        lease = cls(folder, after + 1, LeaseContent(owner, LeaseState.LIVE, 0, timeout, clock.time()), clock)
        path = os.path.join(folder, str(lease.number))
        draft = os.path.join(folder, f".{os.urandom(6).hex()}")
        records.write_at(draft, 0, lease._encoded())
        try:
            os.link(draft, path)
        except FileExistsError:
            pass  # NFS can report this for a link that it made, so only the content tells who won
        finally:
            os.unlink(draft)
        records.write_at(os.path.join(folder, "latest"), after, b".")
        holder = read(folder, lease.number)
        return lease if holder and holder.owner == owner else None

    def point_at(self, folder: str) -> None:
        self._folder = folder

    def is_held(self) -> bool:
        return latest(self._folder) <= self.number

    def beat(self) -> None:
        self.content.beat += 1
        self.content.at = self._clock.time()
        self._write()

    def note_journal(self) -> None:
        self.content.has_journal = True
        self._write()

    def give_up(self, state: LeaseState, message: str = "", failed: bool = False) -> None:
        self.content.state, self.content.message, self.content.failed = state, message[:MAX_MESSAGE], failed
        self.beat()
        self._close()

    def _encoded(self) -> bytes:
        return records.encode(self.content.to_json()).ljust(_SIZE)

    def _write(self) -> None:
        """The file stays open, so that a beat looks up no name, and cannot land in a new run at the same path."""
        try:
            if self._fd is None:
                self._fd = os.open(os.path.join(self._folder, str(self.number)), os.O_WRONLY | os.O_CREAT, 0o644)
            with self._writing:
                os.lseek(self._fd, 0, os.SEEK_SET)
                records.write_all(self._fd, self._encoded())
            os.close(os.dup(self._fd))  # any close makes a network filesystem pass the bytes on
        except OSError:
            self._close()
            raise

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)


class Watcher:
    """Judges the latest lease by whether its counter moves, on this process's own clock."""

    def __init__(self, folder: str, clock: Clock = SYSTEM_CLOCK) -> None:
        self._folder = folder
        self._clock = clock
        self.number = 0
        self.content: Optional[LeaseContent] = None
        self.changes = 0
        self._changed_at = self._polled_at = clock.monotonic()

    @property
    def quiet_for(self) -> float:
        return self._polled_at - self._changed_at

    def excuse(self) -> None:
        """The folder has failed or hung, so its owner could not have been heard."""
        self._changed_at = self._polled_at = self._clock.monotonic()

    def look(self) -> LeaseState:
        """A lease whose owner has died, or has been silent for too long, is vacant whatever it says."""
        now = self._clock.monotonic()
        number = latest(self._folder)
        content = read(self._folder, number)
        if (number, content) != (self.number, self.content):
            self.number, self.content, self._changed_at = number, content, now
            self.changes += 1
        self._polled_at = now
        if number == 0:
            return LeaseState.ENDED
        if content is None:
            is_vacant = self.quiet_for > UNREADABLE_SECONDS
        elif content.state is not LeaseState.LIVE:
            return content.state
        elif procs.is_alive(content.owner) is False:
            # It may have written its last word between the read and the check.
            is_vacant = read(self._folder, number) == content
        else:
            is_vacant = self.quiet_for > content.timeout
        return LeaseState.VACANT if is_vacant else LeaseState.LIVE
