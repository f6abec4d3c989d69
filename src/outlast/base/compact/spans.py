"""Task numbers as runs of consecutive ones: start, stop, start, stop..."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain


def to_spans(numbers: Iterable[int]) -> list[int]:
    spans: list[int] = []
    for number in numbers:
        if spans and spans[-1] == number:
            spans[-1] += 1
        else:
            spans += (number, number + 1)
    return spans


def ranges_of(spans: list[int]) -> Iterator[range]:
    return map(range, spans[::2], spans[1::2])


def from_spans(spans: list[int]) -> Iterator[int]:
    return chain.from_iterable(ranges_of(spans))
