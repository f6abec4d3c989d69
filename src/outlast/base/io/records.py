"""Checksummed JSON lines: the one format of journals, mailboxes, requests and leases.

Also the plain operations on files that must hold on a network filesystem, such as replacing one or taking its size.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Iterator
from typing import Any

from .retry import exists

Json = dict[str, Any]

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_loads = json.JSONDecoder().raw_decode
_BODY_START = len(b'{"crc":"00000000","data":')
_READ_BYTES, _SMALL_READ = 1 << 20, 1 << 16


def encode(data: Any) -> bytes:
    return frame(_dumps(data).encode())


def frame(body: bytes) -> bytes:
    return b'{"crc":"%08x","data":%b}\n' % (zlib.crc32(body), body)


def decode(line: bytes) -> Any:
    """The data in a line without its newline. Raises ValueError if it is torn or damaged."""
    body = line[_BODY_START:-1]
    if int(line[8:16], 16) != zlib.crc32(body):
        raise ValueError("wrong checksum")
    return _loads(body.decode())[0]


def write_all(fd: int, data: bytes | memoryview) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def append_to(path: str, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    try:
        write_all(fd, data)
    finally:
        os.close(fd)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    """For files that are polled. Python's `open` would add a `stat` to each poll."""
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def read_file(path: str) -> bytes:
    with _opened(path) as fd:
        return b"".join(iter(lambda: os.read(fd, _SMALL_READ), b""))


class Tail:
    """Reads the records that another process, perhaps on another host, appends to a file."""

    def __init__(self, path: str, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.error: OSError | None = None  # that the latest read met

    def read(self, is_to_the_end: bool = False) -> list[Any]:
        """The next records, by default about a megabyte. A line that is not whole yet is left for a later call."""
        records, self.error = [], None
        try:
            # Reopening is what makes a network filesystem show new bytes; the size it reports may be stale.
            with _opened(self.path) as fd:
                chunks = [os.pread(fd, _READ_BYTES, self.offset)]
                while chunks[-1] and (is_to_the_end or b"\n" not in chunks[-1]):
                    chunks.append(os.pread(fd, _READ_BYTES, self.offset + sum(map(len, chunks))))
            for line in b"".join(chunks).split(b"\n")[:-1]:
                records.append(decode(line))
                self.offset += len(line) + 1
        except OSError as error:
            self.error = error
        except ValueError:
            pass
        return records

    def read_all(self) -> list[Any]:
        return self.read(is_to_the_end=True)


def write_at(path: str, offset: int, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.lseek(fd, offset, os.SEEK_SET)
        write_all(fd, data)
    finally:
        os.close(fd)


def replace_file(path: str, data: bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as fd:
        write_all(fd, data)


@contextlib.contextmanager
def replacing(path: str, mode: int) -> Iterator[int]:
    """Write a file so that readers see all of the old content or all of the new."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        try:
            yield fd
        finally:
            os.close(fd)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def remove_drafts_of(path: str) -> None:
    """Remove the temporary files of processes that were killed while `replacing` it."""
    folder, name = os.path.split(path)
    for draft in os.listdir(folder):
        if draft.startswith(f".{name}."):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, draft))


def bytes_in(path: str) -> int:
    """Of a file, or of the plain files in a folder. A size may be stale, so each is read on from where it says."""
    mode = os.stat(path).st_mode if exists(path) else 0  # a filesystem that fails must not make it seem empty
    if stat.S_ISDIR(mode):
        return sum(bytes_in(each.path) for each in list(os.scandir(path)) if not each.is_symlink())
    if not stat.S_ISREG(mode):
        return 0
    with open(path, "rb", buffering=0) as file:
        return file.seek(0, os.SEEK_END) + sum(map(len, iter(lambda: file.read(_READ_BYTES), b"")))


def changed_at(path: str) -> int:
    """In nanoseconds. For a folder, that of its newest file, since moving a folder can change its own."""
    if os.path.isdir(path):
        return max((changed_at(each.path) for each in list(os.scandir(path)) if not each.is_symlink()), default=0)
    return os.stat(path).st_mtime_ns if os.path.isfile(path) else 0


def make_folders(path: str) -> None:
    """Like `mkdir -p`, but no level is writable by others, whatever the umask."""
    try:
        os.mkdir(path, 0o755)
    except FileExistsError:
        pass
    except FileNotFoundError:
        parent = os.path.dirname(path)
        if parent in ("", path):
            raise
        make_folders(parent)
        os.makedirs(path, 0o755, exist_ok=True)


def write_for_the_user(path: str, content: bytes) -> None:
    """As a shell's `>` does, so the path may be a pipe or a device. Missing folders are made."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open(path, "wb") as file:
        file.write(content)
