"""The host's side of `outlast fetch`, on a login node or an SSH host."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator

from ...base.io.channel import Channel
from ...protocol.remote import FileKind, FilePart, Message, Product, RemoteFile, RemoteFiles, Stamp

PART_BYTES = 1 << 18


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def kind_of(status: os.stat_result) -> FileKind:
    if stat.S_ISLNK(status.st_mode):
        return FileKind.LINK
    return FileKind.EXECUTABLE if status.st_mode & stat.S_IXUSR else FileKind.PLAIN


def list_files(products: list[Product], own_copy_of: Callable[[str], str] = str) -> RemoteFiles:
    """`own_copy_of` says where this host keeps a path of the run folder."""
    found = RemoteFiles([], [])
    for product in products:
        folder = product.folder if os.path.isdir(product.folder) else os.path.expanduser("~")  # as for its task
        path = own_copy_of(os.path.normpath(os.path.join(folder, os.path.expanduser(product.path))))
        if os.path.exists(path):
            found.files += _files_in(os.path.realpath(path), product.target, os.path.realpath(path))
        else:
            found.missing.append(product.target)
    return found


def _files_in(path: str, target: str, top: str) -> Iterator[RemoteFile]:
    """A link to a file elsewhere stands for that file. One within the product, or to a folder, stays a link."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode) and os.path.isfile(path) and not _is_within(path, top):
            status = os.stat(path)
        names = sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else []
    except FileNotFoundError:  # a running task has just removed it
        return
    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        yield RemoteFile(path, target, stamp_of(status), kind_of(status))
    for name in names:
        yield from _files_in(os.path.join(path, name), os.path.join(target, name), top)


def _is_within(link: str, top: str) -> bool:
    return os.path.realpath(link).startswith(os.path.join(top, ""))


def send_files(channel: Channel[Message], files: list[RemoteFile]) -> None:
    for file in files:
        if file.kind is FileKind.LINK:
            target = os.path.relpath(os.path.realpath(file.path), os.path.dirname(file.path))
            channel.send(FilePart(file.target, is_last=True), os.fsencode(target))
        else:
            send_file(channel, file.path, file.target, file.stamp)


def send_file(channel: Channel[Message], path: str, name: str, stamp: Stamp | None = None) -> None:
    """Its last part says if it could not be read, or was not as `stamp` says throughout."""
    try:
        with open(path, "rb") as file:
            stamp = stamp or stamp_of(os.fstat(file.fileno()))
            while len(data := file.read(PART_BYTES)) == PART_BYTES:
                channel.send(FilePart(name, is_last=False), data)
            trouble = "" if stamp_of(os.fstat(file.fileno()))[:2] == stamp[:2] else "it changed as it was copied"
    except OSError as error:
        data, trouble = b"", str(error.strerror)
    channel.send(FilePart(name, is_last=True, trouble=trouble), data)
