"""Sends shards, code and task folders to a host that has asked for them."""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...agent.staging import transfers
from ...agent.staging.extract import FAULTS
from ...agent.tools.send_folder import NO_SUCH_FOLDER
from ...base.errors import OutlastError
from ...base.io.call_log import LoggedCall
from ...base.io.retry import DEFAULT_OUTAGE, patiently
from ...base.text import last_lines
from ...protocol import frames
from ...protocol.plan import Site
from ...rundir.folder import RunFolder
from ...rundir.paths import CODE, UPLOAD_DATA, UPLOAD_END, AgentFolder
from .command import bootstrap, ssh_command

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Send = Callable[[frames.Frame, bytes], None]


class _NowhereError(Exception):
    """What a host has asked for does not exist."""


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


def ship(site: Site, folder: RunFolder, wanted: frames.UploadWanted, send: Send) -> None:
    """The host names a part of the run folder, a version of the code, or a task whose shard has been written down."""

    def pack() -> None:
        if wanted.request:
            request = frames.FileRequest.from_json(json.loads(wanted.request))
            _send_copy(site, folder, request, _RemoteFile(send, wanted, UPLOAD_DATA))
            return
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
    except _NowhereError:
        last_word = transfers.NOWHERE
    except (*FAULTS, ValueError) as error:
        last_word = f"it could not be sent to this host: {error}".encode(errors="replace")
    _RemoteFile(send, wanted, UPLOAD_END).write(last_word)


def _send_copy(site: Site, folder: RunFolder, request: frames.FileRequest, out: _RemoteFile) -> None:
    path = os.path.normpath(os.path.join(folder.path, request.name))
    if not path.startswith((os.path.join(folder.tasks, ""), folder.output(""))):
        raise ValueError(f"{request.name!r} is neither a task's folder nor an output")
    if request.host in site.hosts and _pass_on(site, folder.id, request, out):
        return
    if not os.path.exists(path):
        raise _NowhereError
    transfers.pack_copy(path, out)


def _pass_on(site: Site, run_id: str, request: frames.FileRequest, out: _RemoteFile) -> bool:
    """Another host's copy, over a connection of its own, since that host may have no agent. False if it has none."""
    argv = ssh_command(site, request.host)
    call, workdir = LoggedCall(argv), site.folder if os.path.isdir(site.folder) else None
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as errors:
        given.write(bootstrap("send_folder", run_id) + os.fsencode(request.name))
        given.seek(0)
        with subprocess.Popen(argv, stdin=given, stdout=subprocess.PIPE, stderr=errors, cwd=workdir) as ssh:
            assert ssh.stdout is not None
            if frames.GREETING in ssh.stdout:  # whatever came before is a login banner
                shutil.copyfileobj(ssh.stdout, out)
        errors.seek(0)
        said = "".join(last_lines(errors.read(), 1))
    call.ended(f"exited {ssh.returncode}", err=said)
    if ssh.returncode not in (0, NO_SUCH_FOLDER):
        raise OutlastError(f"{request.host} did not send it ({said or 'the connection closed'})")
    return ssh.returncode == 0
