"""Sends shards and code to a host that has asked for them."""

from __future__ import annotations

import io
import json
import os
import re
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...agent.staging import transfers
from ...agent.staging.extract import FAULTS
from ...base.io.retry import DEFAULT_OUTAGE, patiently
from ...protocol import frames
from ...rundir.folder import RunFolder
from ...rundir.paths import CODE, UPLOAD_DATA, UPLOAD_END, AgentFolder

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Send = Callable[[frames.Frame, bytes], None]


class _RemoteFile(io.RawIOBase):
    """A file in an agent's folder on the host."""

    def __init__(self, send: Send, wanted: frames.UploadWanted, name: str) -> None:
        self._send, self._agent, self._offset = send, wanted.agent, 0
        self._name = os.path.join(AgentFolder("").upload(wanted.attempt), name)

    def write(self, buffer: ReadableBuffer) -> int:
        data = bytes(buffer)
        self._send(frames.FileData(self._agent, self._name, self._offset), data)
        self._offset += len(data)
        return len(data)


def ship(folder: RunFolder, wanted: frames.UploadWanted, send: Send) -> None:
    """The host names a version of the code, or a task, whose shard was written down when it was sent there."""

    def pack() -> None:
        if found := re.fullmatch(rf"{CODE}([0-9a-f]+)", wanted.attempt):
            transfers.pack_code(folder.code(found[1]), _RemoteFile(send, wanted, UPLOAD_DATA))
            return
        with open(folder.upload_order(int(wanted.attempt.partition(".")[0]))) as file:
            split = json.load(file)
        with tempfile.TemporaryDirectory(dir=folder.cache) as scratch:
            transfers.pack(split, _RemoteFile(send, wanted, UPLOAD_DATA), scratch, folder.cache)

    last_word = transfers.WHOLE_UPLOAD
    try:
        patiently(pack, DEFAULT_OUTAGE)
    except (*FAULTS, ValueError) as error:
        last_word = f"it could not be sent to this host: {error}".encode(errors="replace")
    _RemoteFile(send, wanted, UPLOAD_END).write(last_word)
