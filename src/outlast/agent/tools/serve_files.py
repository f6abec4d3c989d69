"""Answers `outlast fetch` on an SSH host."""

from __future__ import annotations

import contextlib
import functools
import os
import sys

from ...base.io.channel import GREETING, Channel, ChannelClosedError
from ...protocol import remote
from ..staging import file_server

_PATIENCE = 60.0


def main() -> None:
    own_files = os.path.join(*sys.argv[1:])
    channel = Channel(0, 1, remote.decode, _PATIENCE)
    channel.greeted.set()
    channel.listen()
    with contextlib.suppress(ChannelClosedError):
        channel.write(GREETING)
        channel.send(remote.Welcome("", "", ""))
        channel.start_pinging()
        while True:
            request, _ = channel.receive()
            try:
                channel.send(remote.Done(_answer(request, channel, own_files)))
            except OSError as error:
                channel.send(remote.Failed([f"{error.filename}: {error.strerror}."], 2))


def _answer(request: remote.Message, channel: Channel[remote.Message], own_files: str) -> object:
    if isinstance(request, remote.ListFiles):
        own_copy_of = functools.partial(_own_copy, own_files, request.run_folder)
        return file_server.list_files(request.products, own_copy_of).to_json()
    assert isinstance(request, remote.ReadFiles)
    file_server.send_files(channel, request.files)
    return None


def _own_copy(own_files: str, run_folder: str, path: str) -> str:
    own = own_files + path.removeprefix(run_folder)
    return own if path.startswith(os.path.join(run_folder, "")) and os.path.exists(own) else path
