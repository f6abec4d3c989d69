"""Requests from commands and Python programs, to the coordinator of a live run."""

from __future__ import annotations

import signal
import time

from ..backends.base import RunEnded
from ..base import procs
from ..base.records import Json
from ..core.engine import Engine
from ..core.selection import Choice, select
from ..protocol.plan import Expansion
from ..store import requests
from ..store.folder import RunFolder
from .post import Post

HOLD_SECONDS = 90.0  # that a run stays open without a word from a program on another host


class Desk:
    def __init__(self, folder: RunFolder, engine: Engine, post: Post) -> None:
        self._folder, self._engine, self._post = folder, engine, post
        self._served: list[str] = []
        self._next_look = 0.0
        self._held_until = time.monotonic() + HOLD_SECONDS

    @property
    def is_held_open(self) -> bool:
        """Whether a Python program may still add tasks."""
        ledger = self._engine.ledger
        if not ledger.plan.held_open or ledger.is_closed:
            return False
        is_alive = procs.is_alive(ledger.plan.request["holder"])
        return time.monotonic() < self._held_until if is_alive is None else is_alive

    @property
    def has_served(self) -> bool:
        return bool(self._served)

    def serve(self, now: float, is_ready: bool) -> bool:
        ledger = self._engine.ledger
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + (0.01 if ledger.plan.held_open else 0.1)
        for path, request in requests.pending(self._folder):
            is_cancel = request["t"] == "cancel" and not request["only"]
            if is_cancel and (request["lease"] >= ledger.first_lease or request.get("of") == ledger.plan.session):
                self._served.append(path)
                raise RunEnded("cancelled", "")
            if is_cancel or is_ready:
                self._served.append(path)
                if request.get("session", ledger.plan.session) == ledger.plan.session and not is_cancel:
                    self._serve(request, now)
        return bool(self._served)

    def acknowledge(self) -> None:
        """Once their effects are in the journal."""
        while self._served:
            requests.remove(self._served.pop())

    def _serve(self, request: Json, now: float) -> None:
        engine, kind = self._engine, request["t"]
        self._held_until = time.monotonic() + HOLD_SECONDS
        if kind == "cancel" and request["lease"] >= engine.ledger.first_lease:
            engine.cancel(select(engine.ledger, request["only"]))
        elif kind == "add":
            stage = engine.ledger.stages[request["stage"]]
            found = Expansion(list(request["tasks"]), request["tasks"])
            engine.list_stage(stage, found, Choice(stage.spec, whole=True), adds=True)
        elif kind == "close":
            engine.record({"t": "closed"})
        elif kind == "avoid":
            engine.avoid_node(request["node"], request["why"], now)
        elif kind == "forgive":
            engine.forgive_node(request["node"], now)
        elif kind == "inject" and request["fault"] == "kill-coordinator":
            self.acknowledge()
            signal.raise_signal(signal.SIGKILL)
        elif kind == "inject" and (agent := engine.ledger.agents.get(request["agent"])):
            self._post.send(agent, request)
