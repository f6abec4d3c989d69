"""The compressed pages that are kept unpacked."""

from __future__ import annotations

from collections.abc import Callable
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
