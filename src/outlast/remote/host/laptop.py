"""What a command that runs for a laptop can ask of that laptop."""

from __future__ import annotations

from ...base.io.channel import Channel
from ...base.io.records import Json
from ...protocol import remote
from .streams import HostStreams


class Laptop:
    """`bookmark` is the command's last, if it has been running over a connection that was lost."""

    def __init__(self, channel: Channel[remote.Message], streams: HostStreams, bookmark: Json | None) -> None:
        self._channel, self._streams, self.bookmark = channel, streams, bookmark

    def save_bookmark(self, data: Json) -> None:
        if data != self.bookmark:
            self.bookmark = data
            self._streams.flush()
            self._channel.send(remote.Bookmark(data))

    def write_file(self, path: str, content: bytes) -> None:
        self._streams.flush()
        self._channel.send(remote.FilePart(path, is_last=True), content)
