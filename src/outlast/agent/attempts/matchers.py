"""Users' patterns are matched in other processes, since a regular expression may take any time and ignore signals."""

from __future__ import annotations

import contextlib
import json
import marshal
import signal
import socket
from collections import deque
from collections.abc import Callable

from ...base.process.ownership import Child, Children
from ..launch.environment import Environment
from ..launch.work import Patterns
from ..node.shell import through_bash
from ..poller import Poller

MOST_BYTES_AT_ONCE = 1 << 16
MOST_BYTES_WAITING = 4 << 20  # beyond this a task's output is not read, so that it waits for its own patterns
LONGEST_SEARCH = 60.0  # of one piece of output, which is then skipped
ANOTHER_AFTER = 0.1  # for which a search may wait before one more process is started
MOST_FOR_A_STAGE = 8  # processes, so that a slow pattern cannot fill the node with them
LONGEST_IDLE = 60.0
MOST_DEATHS = 3  # of matchers over one piece, which is then skipped


class Search:
    """One attempt's output, on its way through a matcher."""

    def __init__(self, patterns: Patterns, on_progress: Callable[[float], None]) -> None:
        self.patterns, self._on_progress = patterns, on_progress
        self.pieces: deque[bytes] = deque()  # of whole lines. The first may be with a matcher
        self.waiting_bytes = 0
        self.moved_at = 0.0  # when a piece was last searched, or the first began to wait
        self.matched: dict[str, str] = {}  # a pattern, and the first line that it matched
        self.has_skipped, self.deaths = False, 0

    def add(self, lines: bytes, now: float) -> None:
        if not self.pieces:
            self.moved_at = now
        self.pieces.append(lines)
        self.waiting_bytes += len(lines)

    def is_far_behind(self) -> bool:
        return self.waiting_bytes > MOST_BYTES_WAITING

    def request(self) -> bytes:
        """For the first piece, to which it joins those that follow while they are small."""
        joined = [self.pieces.popleft()]
        size = len(joined[0])
        while self.pieces and (size := size + len(self.pieces[0])) < MOST_BYTES_AT_ONCE:
            joined.append(self.pieces.popleft())
        self.pieces.appendleft(b"\n".join(joined))
        self.waiting_bytes += len(joined) - 1
        wanted = [each for each in self.patterns.all if each not in self.matched or each == self.patterns.progress]
        return marshal.dumps((wanted, self.pieces[0]))

    def take_answer(self, found: dict[str, str] | None, now: float) -> None:
        """None if the piece is skipped. It then counts as progress, since nothing shows that it is none."""
        if self.pieces:
            self.waiting_bytes -= len(self.pieces.popleft())
        self.moved_at, self.deaths = now, 0
        self.has_skipped |= found is None
        self.matched = (found or {}) | self.matched
        if found is None or self.patterns.progress in found:
            self._on_progress(now)

    def cancel(self) -> None:
        self.pieces.clear()
        self.waiting_bytes = 0


class _Matcher:
    """One process of `match_lines`."""

    def __init__(self, child: Child, connection: socket.socket, now: float) -> None:
        self.child, self.connection = child, connection
        self.search: Search | None = None
        self.since = now  # when it was given that search, or became idle
        self.unsent = self.answer = b""

    def send(self) -> None:
        """As much of its request as the socket takes."""
        if self.unsent:
            with contextlib.suppress(OSError):
                self.unsent = self.unsent[self.connection.send(self.unsent) :]


class Matchers:
    """One process serves every attempt while patterns are quick. More are started when searches have to wait."""

    def __init__(self, children: Children, poller: Poller, environment: Environment) -> None:
        self._children, self._poller, self._environment = children, poller, environment
        self._matchers: list[_Matcher] = []
        self._waiting: dict[Search, None] = {}
        self._may_start_at = 0.0

    @property
    def children(self) -> list[Child]:
        return [matcher.child for matcher in self._matchers]

    def submit(self, search: Search, now: float) -> None:
        """Call it whenever the search has been given more output."""
        if search not in self._waiting and all(matcher.search is not search for matcher in self._matchers):
            self._waiting[search] = None
            self._hand_out(now)

    def tick(self, now: float) -> None:
        for matcher in list(self._matchers):
            matcher.send()
            search, seconds = matcher.search, now - matcher.since
            if search and seconds > LONGEST_SEARCH:
                search.take_answer(None, now)
                self._end(matcher)
            elif (search and not search.pieces and seconds > ANOTHER_AFTER) or seconds > LONGEST_IDLE:
                self._end(matcher)
        self._hand_out(now)

    def make_up_for_pause(self, seconds: float) -> None:
        for matcher in self._matchers:
            matcher.since += seconds

    def _hand_out(self, now: float) -> None:
        for search in list(self._waiting):
            searches = [matcher.search for matcher in self._matchers if matcher.search]
            if not search.pieces:
                del self._waiting[search]
            elif sum(each.patterns is search.patterns for each in searches) < MOST_FOR_A_STAGE:
                if not (matcher := self._free_matcher(search, now)):
                    return
                del self._waiting[search]
                matcher.search, matcher.since, matcher.unsent = search, now, search.request()
                matcher.send()

    def _free_matcher(self, search: Search, now: float) -> _Matcher | None:
        if idle := next((matcher for matcher in self._matchers if matcher.search is None), None):
            return idle
        if now < self._may_start_at or (self._matchers and now - search.moved_at < ANOTHER_AFTER):
            return None
        self._may_start_at = now + ANOTHER_AFTER
        try:
            return self._start(now)
        except OSError:  # the node is short of something, and the next tick tries again
            return None

    def _start(self, now: float) -> _Matcher:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            argv = through_bash(self._environment.own_code.command("outlast.agent.attempts.match_lines"))
            matcher = _Matcher(self._children.spawn(argv, self._environment.base, input=theirs.fileno()), ours, now)
            on_failure.pop_all()
        ours.setblocking(False)
        self._matchers.append(matcher)
        self._poller.watch(ours.fileno(), lambda now: self._read(matcher, now))
        return matcher

    def _read(self, matcher: _Matcher, now: float) -> None:
        try:
            data = matcher.connection.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:  # it was killed, and another gets its piece
            if search := matcher.search:
                search.deaths += 1
                if search.deaths >= MOST_DEATHS:
                    search.take_answer(None, now)
            self._end(matcher)
            return
        matcher.answer += data
        if matcher.search and matcher.answer.endswith(b"\n"):
            matcher.search.take_answer(json.loads(matcher.answer), now)
            self._waiting[matcher.search] = None
            matcher.search, matcher.since, matcher.answer = None, now, b""
            self._hand_out(now)

    def _end(self, matcher: _Matcher) -> None:
        self._matchers.remove(matcher)
        self._poller.close(matcher.connection.detach())
        matcher.child.signal_group(signal.SIGKILL)
        if matcher.search:
            self._waiting[matcher.search] = None
