"""A project that a laptop has sent to a login node: where outlast keeps its notes in it, and what they say."""

import os
from dataclasses import field
from typing import Optional

from ..base.io import records
from ..base.io.records import Json
from ..base.structs import struct
from ..protocol.codec import Record
from .folder import DEFAULT_PARENT

NOTES = os.path.join(DEFAULT_PARENT, ".copy")  # no run's name begins with a dot


@struct
class Source(Record):
    """What the laptop has said of the project. The copy has no git repository to ask."""

    project: str
    tracked: list[str] = field(default_factory=list)
    commit: Optional[str] = None


class ProjectCopy:
    """Its `root` is the site's `dir`."""

    def __init__(self, root: str) -> None:
        self.root = root

    @classmethod
    def around(cls, path: str) -> Optional["ProjectCopy"]:
        """The one of this user's that holds this path, if any does."""
        path = os.path.abspath(path)
        while not (os.path.isdir(notes := os.path.join(path, NOTES)) and os.stat(notes).st_uid == os.getuid()):
            if path == os.path.dirname(path):
                return None
            path = os.path.dirname(path)
        return cls(path)

    def at(self, *names: str) -> str:
        return os.path.join(self.root, NOTES, *names)

    def source(self) -> Optional[Source]:
        """None until files have been sent."""
        data = self.read("source")
        return Source.from_json(data) if data else None

    def sites(self) -> dict[str, Json]:
        """Those whose `login` leads here, each with its keys."""
        return self.read("sites")

    def read(self, name: str) -> Json:
        found = records.Tail(self.at(name)).read()
        return dict(found[0]) if found else {}

    def write(self, name: str, data: Json) -> None:
        if data != self.read(name):
            records.replace_file(self.at(name), records.encode(data), 0o600)
