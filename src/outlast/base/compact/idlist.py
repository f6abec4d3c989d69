"""A list of task ids that takes a few bytes for each, since neighbours are nearly the same text."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import overload

from .paged import PageCache

PAGE = 1024  # ids
_SEPARATOR = "\0"  # which an id holds only as an escape


class IdList(Sequence[str]):
    """Only grows. Each full page is compressed, so reading in order is quicker than reading here and there.

    No thread may read it while another extends it.
    """

    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._pages: list[bytes] = []
        self._rest: list[str] = []
        self._unpacked: PageCache[list[str]] = PageCache()
        self.extend(ids)

    def __len__(self) -> int:
        return len(self._pages) * PAGE + len(self._rest)

    @overload
    def __getitem__(self, place: int) -> str: ...

    @overload
    def __getitem__(self, place: slice) -> list[str]: ...

    def __getitem__(self, place: int | slice) -> str | list[str]:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        page, offset = divmod(place if place >= 0 else range(len(self))[place], PAGE)
        return self._page(page)[offset]

    def __iter__(self) -> Iterator[str]:
        return self.between(0, len(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(str.__eq__, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"IdList({list(self)!r})"

    def between(self, start: int, stop: int) -> Iterator[str]:
        read = self._in_passing if stop - start > PAGE else self._page
        pages = map(read, range(start // PAGE, len(self._pages) + 1))
        return islice(chain.from_iterable(pages), start % PAGE, start % PAGE + max(0, stop - start))

    def holding(self, text: str) -> Iterator[int]:
        """The places of the ids that hold this text."""
        wanted = _encode(text)
        for page in range(len(self._pages) + 1):
            if page == len(self._pages) or wanted in zlib.decompress(self._pages[page]):
                yield from (page * PAGE + offset for offset, each in enumerate(self._in_passing(page)) if text in each)

    def extend(self, ids: Iterable[str]) -> None:
        if isinstance(ids, IdList) and not self._rest:
            self._pages += ids._pages
            ids = ids._rest
        remaining = iter(ids)
        self._rest += islice(remaining, PAGE - len(self._rest))
        while len(self._rest) == PAGE:
            self._pages.append(zlib.compress(_encode(_SEPARATOR.join(self._rest)), 1))
            self._rest = list(islice(remaining, PAGE))

    def to_json(self) -> list[str]:
        return list(self)

    @classmethod
    def from_json(cls, ids: list[str]) -> IdList:
        return cls(ids)

    def _page(self, page: int) -> list[str]:
        return self._rest if page == len(self._pages) else self._unpacked.get(page, self._unpack)

    def _in_passing(self, page: int) -> list[str]:
        return self._rest if page == len(self._pages) else self._unpack(page)

    def _unpack(self, page: int) -> list[str]:
        return zlib.decompress(self._pages[page]).decode(errors="surrogatepass").split(_SEPARATOR)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
