"""The program that looks for a stage's patterns in its tasks' output. Its input is a socket to the agent.

It reads pairs of patterns and output, and answers each with a line of JSON: for each pattern that it has found, the
line in which it did. The answer is null if this Python cannot run one of the patterns.
"""

from __future__ import annotations

import contextlib
import json
import marshal
import os
import re
import sys

# It changes nothing of what is found, and makes the time grow with the square of a line's length.
_LEADING_WILDCARD = re.compile(r"\A\.\*\??(?!\+)")


def line_around(text: str, position: int) -> str:
    start = max(text.rfind("\n", 0, position) + 1, position - 150)
    return text[start : start + 300].partition("\n")[0].strip()


def search(patterns: list[str], output: bytes) -> dict[str, str] | None:
    text, lines = output.decode(errors="replace"), {}
    for pattern in patterns:
        try:
            found = re.search(_LEADING_WILDCARD.sub("", pattern), text, re.M)
        except (re.error, SystemError, MemoryError):
            return None
        if found:
            lines[pattern] = line_around(text, found.start())
    return lines


def main() -> None:
    with contextlib.suppress(EOFError, OSError), open(os.dup(0), "w") as answers:
        while True:
            print(json.dumps(search(*marshal.load(sys.stdin.buffer))), file=answers, flush=True)
