"""A mapping from task numbers that keeps all but its latest values compressed."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterator, MutableMapping
from itertools import compress, count, groupby
from typing import Generic, TypeVar

P = TypeVar("P")

LEAST_ROOM = 128  # pages
_FEW_READS = 16  # of a page, for each time that it is unpacked


class PageCache(Generic[P]):
    """Small while pages are read in order. It grows for a reader that jumps about, as in a table that was re-sorted."""

    def __init__(self) -> None:
        self._pages: dict[int, P] = {}
        self._room = LEAST_ROOM
        self._dropped: set[int] = set()
        self._reads = 0  # since the last were dropped

    def __reduce__(self) -> tuple[object, ...]:
        return PageCache, ()

    def get(self, number: int, unpack: Callable[[int], P]) -> P:
        self._reads += 1
        page = self._pages.get(number)
        if page is None:
            if len(self._pages) >= self._room:
                self._make_room()
            page = self._pages[number] = unpack(number)
        return page

    def forget(self, number: int) -> None:
        self._pages.pop(number, None)

    def _make_room(self) -> None:
        have_come_back = len(self._dropped.intersection(self._pages)) > self._room / 2
        if have_come_back and self._reads < _FEW_READS * self._room:
            self._room *= 2
        else:
            self._dropped.update(self._pages)
            self._pages, self._reads = {}, 0


V = TypeVar("V")

PAGE = 256  # tasks
MOST_RECENT = 32_768  # values


class Paged(MutableMapping[int, V]):
    """Its values are JSON, and must not be changed in place. It goes through its tasks in order of number.

    A page is a row of compressed chunks, of which the later ones count. So writing never unpacks anything, in
    whatever order it comes, and nor does asking whether a task is there. No thread may read while another writes.
    """

    def __init__(self) -> None:
        self._is_there = bytearray()  # by task
        self._count = 0
        self._recent: dict[int, V] = {}
        self._pages: dict[int, bytes] = {}
        self._unpacked: PageCache[dict[int, V]] = PageCache()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return compress(count(), self._is_there)

    def __contains__(self, task: object) -> bool:
        return isinstance(task, int) and task < len(self._is_there) and self._is_there[task] == 1

    def __getitem__(self, task: int) -> V:
        if task in self._recent:
            return self._recent[task]
        if task not in self:
            raise KeyError(task)
        return self._unpacked.get(task // PAGE, self._unpack)[task]

    def get(self, task: int, default: V | None = None) -> V | None:  # type: ignore[override]
        """Without the cost of an exception, since most tasks have no value."""
        return self[task] if task < len(self._is_there) and self._is_there[task] else default

    def since(self, first: int) -> Iterator[int]:
        """Its tasks from that number on."""
        return compress(count(first), self._is_there[first:])

    def __setitem__(self, task: int, value: V) -> None:
        if task >= len(self._is_there):
            self._is_there += bytes(task + PAGE - len(self._is_there))
        self._count += not self._is_there[task]
        self._recent[task], self._is_there[task] = value, True
        if len(self._recent) > MOST_RECENT:
            self.pack()

    def __delitem__(self, task: int) -> None:
        if task not in self:
            raise KeyError(task)
        self._count, self._is_there[task] = self._count - 1, False
        self._recent.pop(task, None)

    def __getstate__(self) -> dict[str, object]:
        self.pack()
        return vars(self)

    @property
    def page_count(self) -> int:
        return len(self._is_there) // PAGE + 1

    def chunks(self, page: int) -> bytes:
        """Without what has been written since the last `pack`."""
        return self._pages.get(page, b"")

    def pack(self) -> None:
        for page, tasks in groupby(sorted(self._recent), lambda task: task // PAGE):
            chunk = self._encode([(task, self._recent[task]) for task in tasks])
            self._pages[page] = self._pages.get(page, b"") + zlib.compress(chunk, 1)
            self._unpacked.forget(page)
        self._recent = {}

    def _unpack(self, page: int) -> dict[int, V]:
        values, chunks = dict[int, V](), self.chunks(page)
        while chunks:
            stream = zlib.decompressobj()
            values.update(self._decode(stream.decompress(chunks)))
            chunks = stream.unused_data
        return values

    def _encode(self, pairs: list[tuple[int, V]]) -> bytes:
        return json.dumps(pairs, separators=(",", ":")).encode()

    def _decode(self, chunk: bytes) -> list[tuple[int, V]]:
        pairs: list[tuple[int, V]] = json.loads(chunk)
        return pairs
