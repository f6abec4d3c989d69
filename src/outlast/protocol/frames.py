"""What goes over an SSH connection, between a coordinator and the relay that it has sent there.

A frame is a JSON line and then `size` bytes. Both ends are always of the same release.
"""

import json
from collections.abc import Iterator
from typing import Union

from ..base.structs import struct
from .codec import Decoder, Record

GREETING = b"outlast-relay-1\n"


@struct
class FileData(Record):
    """Either way: the frame's bytes belong in a file of an agent's folder, at this offset."""

    TAG = "data"

    agent: str
    name: str
    offset: int


@struct
class SetEnvironment(Record):
    """To the host: variables for the agents that it starts."""

    TAG = "env"

    values: dict[str, str]


@struct
class MirrorAgent(Record):
    """To the host: send what an agent's folder has beyond these sizes, from now on. Perhaps start the agent too."""

    TAG = "mirror"

    agent: str
    have: dict[str, int]
    start: bool


@struct
class KillAgent(Record):
    """To the host: end an agent that was given up for silent."""

    TAG = "kill"

    agent: str


@struct
class ForgetAgent(Record):
    """To the host: the agent's end is in the journal, so its folder can go."""

    TAG = "forget"

    agent: str


@struct
class FolderMade(Record):
    """From the host: an output holds this folder, which may be empty."""

    TAG = "folder"

    agent: str
    name: str


@struct
class UploadWanted(Record):
    """From the host: this attempt cannot read its shard there, or lacks what its `request` names."""

    TAG = "want"

    agent: str
    attempt: str
    request: str = ""  # a `FileRequest`, as JSON


@struct
class FileRequest(Record):
    """For a task's folder or a shard's output."""

    name: str  # its path within the run folder
    host: str  # that may have a copy of its own, which then comes first


@struct
class AgentOver(Record):
    """From the host: the agent and its tasks are dead, and all that it wrote has been sent."""

    TAG = "over"

    agent: str


Frame = Union[FileData, SetEnvironment, MirrorAgent, KillAgent, ForgetAgent, FolderMade, UploadWanted, AgentOver]
_decode: Decoder[Frame] = Decoder(Frame)


def pack(frame: Frame, payload: bytes = b"") -> bytes:
    return json.dumps({**frame.to_json(), "size": len(payload)}).encode() + b"\n" + payload


def unpack(buffer: bytearray) -> Iterator[tuple[Frame, bytes]]:
    """Take the whole frames from the front of the buffer."""
    while (end := buffer.find(b"\n")) >= 0:
        header = json.loads(buffer[:end])
        stop = end + 1 + header["size"]
        if len(buffer) < stop:
            return
        payload = bytes(buffer[end + 1 : stop])
        del buffer[:stop]
        yield _decode(header), payload
