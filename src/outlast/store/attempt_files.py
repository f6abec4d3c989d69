"""What an attempt leaves in the run folder: its log, its task's folder, and its metrics so far."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from ..base.io import records
from ..core.state.run import RunState
from ..protocol.messages import LiveMetrics
from ..protocol.outcomes import OWN_FILE, LogPlace
from ..rundir.folder import RunFolder
from ..rundir.paths import AgentFolder

TAIL_BYTES = 16384
_CHUNK_BYTES = 1 << 16


@dataclass
class Log:
    """One node's output of one attempt, wherever its agent put it."""

    folder: AgentFolder
    name: str
    node: str
    place: LogPlace | None  # None if the attempt is running, or its agent never said

    @property
    def path(self) -> str | None:
        """Of its own file, if it has one."""
        path = self.folder.log(self.name)
        return path if (self.place is None or self.place.offset == OWN_FILE) and os.path.exists(path) else None

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        is_packed = self.place is not None and self.place.offset != OWN_FILE
        offset, length = self.place if self.place and is_packed else (0, 1 << 62)
        try:
            with open(self.folder.packed_log if is_packed else self.folder.log(self.name), "rb") as file:
                file.seek(offset + start)
                while start < length and (data := file.read(min(_CHUNK_BYTES, length - start))):
                    start += len(data)
                    yield data
        except FileNotFoundError:  # it printed nothing
            return

    def tail(self, size: int = TAIL_BYTES) -> bytes:
        length = self.place.length if self.place else 0
        if path := self.path:
            length = os.path.getsize(path)
        return b"".join(self.chunks(max(0, length - size)))[-size:]


def task_dir(folder: RunFolder, state: RunState, task: int) -> str | None:
    return folder.task_dir(state.ids[task], state.generation.get(task, 0)) if state.has_task_dir(task) else None


def save_live_metrics(folder: RunFolder, live: list[LiveMetrics]) -> None:
    records.replace_file(folder.live_metrics, records.encode([each.to_json() for each in live]))


def load_live_metrics(folder: RunFolder) -> dict[tuple[int, int], LiveMetrics]:
    """Of running attempts, as their coordinator last heard them, by task and attempt. Ended ones may linger."""
    entries = (LiveMetrics.from_json(data) for saved in records.Tail(folder.live_metrics).read() for data in saved)
    return {(each.task, each.attempt): each for each in entries}
