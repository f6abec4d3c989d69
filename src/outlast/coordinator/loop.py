"""The coordinator's loop: hear, decide, write the journal, and only then act."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ..backends import backend_for
from ..backends.base import Context, HandOver, RunEnded
from ..base import records
from ..base.errors import is_disk_full
from ..base.records import Json
from ..base.text import duration, some_of
from ..core.engine import Engine, Start, Stop
from ..core.ledger import Ledger
from ..core.state import SET_ASIDE
from ..core.summary import summarise
from ..protocol.lease import Lease
from ..store import journal
from ..store.folder import RunFolder
from ..store.node_memory import NodeMemory
from .chores import Chores
from .desk import Desk
from .dispatch import Dispatch
from .post import Post

QUICKEST, SLOWEST = 0.003, 0.2
STOP_SECONDS = 15.0  # for agents to stop their tasks and say so


class DeposedError(Exception):
    """A newer lease exists."""


class Coordinator:
    def __init__(self, folder: RunFolder, lease: Lease, ledger: Ledger, writer: journal.Writer, host: str | None):
        self._folder, self._lease, self._ledger, self._writer = folder, lease, ledger, writer
        self._wake = threading.Event()
        self._backend = backend = backend_for(ledger.plan.site)
        self._engine = engine = Engine(ledger, backend)
        self._post = Post(folder, lease.number, engine, backend.setup_for)
        self._dispatch = Dispatch(folder, engine, self._post)
        self._desk = Desk(folder, engine, self._post)
        self._memory = NodeMemory(backend.memory_key) if backend.memory_key and not ledger.plan.is_errand else None
        self._remembered: set[str] = set()
        self._chores: Chores | None = None
        self._pause = QUICKEST
        self._summary_due = self._housekeeping_due = 0.0
        self._last_summary: Json = {}
        self._journal_is_broken = False
        backend.attach(Context(folder, engine, self._post, self._wake, lease.is_held, host))
        for agent in [*ledger.agents.values(), *(a for a in ledger.departed.values() if a.gone and not a.gone["dead"])]:
            self._post.open(agent)
            if agent.gone:
                self._post.send(agent, {"t": "quit"})

    def run(self) -> None:
        """Returns when the run has ended and nothing of it is left. Raises HandOver or DeposedError otherwise."""
        try:
            if self._ledger.ending is None:
                self._work()
        except RunEnded as ending:
            self.end(ending.reason, ending.message)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self.end("stopped", self._disk_full(error.strerror or ""))
        except HandOver:
            self._commit()
            self._writer.sync()
            raise
        else:
            self.end("done", "")

    def _work(self) -> None:
        engine = self._engine
        for node, entry in self._memory.recall().items() if self._memory else ():
            if node in self._backend.node_names:
                engine.avoid_node(node, entry["why"], time.time())
                engine.note(f"{node} is left out: {entry['why']}. `outlast nodes --forgive {node}` lets it back in.")
        self._chores = chores = Chores(self._folder, engine, self._backend, self._wake)
        while True:
            now, started = time.time(), time.monotonic()
            news = self._desk.serve(now, chores.is_ready) | self._post.read_all(now)
            reading_took = time.monotonic() - started
            if self._post.disk_trouble:
                raise RunEnded("stopped", self._disk_full(self._post.disk_trouble))
            if self._ledger.unpublished:
                self._commit(sync=True)
                self._dispatch.publish()
            chores.tick()
            if chores.is_ready:
                if self._backend.may_start():
                    engine.schedule(now)
                if not (engine.has_work(now) or self._desk.is_held_open):
                    chores.tick()
                    if not chores.is_busy and not engine.has_work(now):
                        return self._finish()
                self._backend.supply(now)
            self._backend.watch(now)
            self._keep_house(now)
            self._commit()
            self._rest(news, reading_took)

    def _finish(self) -> None:
        if self._ledger.plan.held_open and not self._ledger.is_closed:
            raise RunEnded("stopped", "The program that was adding tasks ended early. Run it again to resume.")
        if stranded := self._engine.placement.lanes():
            nodes = [node for node in self._ledger.tally.barred.values() if node.state == SET_ASIDE]
            reasons = "".join(f"\n  {node.name}: {node.why}" for node in nodes[:8])
            remedy = ", then `outlast nodes --forgive NODE` if it is listed," if self._memory else ""
            raise RunEnded(
                "refused",
                f"No node is left for {some_of([lane.stage.spec.name for lane in stranded])}. Set aside:{reasons}\n"
                f"Mend that{remedy} and run again.",
            )

    def end(self, reason: str, message: str) -> None:
        """Stop what runs, give back every node, and check that it is gone."""
        engine, ledger = self._engine, self._ledger
        if ledger.ending is None:
            engine.record({"t": "end", "reason": reason, "message": message, "at": time.time()})
        if self._chores:
            self._chores.abandoned.set()
        engine.stop_everything()
        deadline = time.monotonic() + STOP_SECONDS
        while True:
            now, is_late = time.time(), time.monotonic() > deadline or self._journal_is_broken
            self._post.read_all(now)
            for agent in list(ledger.agents.values()):
                if is_late or not agent.tasks or self._backend.is_out_of_reach(agent):
                    engine.agent_gone(agent, "cancelled", "the run ended", now, dead=not agent.tasks)
            self._backend.watch(now)
            self._commit_if_possible()
            if not ledger.agents and self._backend.wind_down(now) and not (self._chores and self._chores.is_merging):
                break
            self._wake.wait(0.005 if ledger.plan.site.backend == "local" else 0.05)
            self._wake.clear()
        with contextlib.suppress(OSError):
            self._dispatch.publish()
        self._commit_if_possible()
        self._remember_nodes()
        engine.refresh()
        with contextlib.suppress(OSError):
            self._write_summary(is_live=False)

    def leave(self) -> None:
        self._backend.leave()

    def _disk_full(self, cause: str) -> str:
        with contextlib.suppress(OSError):
            os.unlink(self._folder.reserve)
        return f"{self._folder.path} could not be written ({cause}). Free some space, then run again to resume."

    def _commit_if_possible(self) -> None:
        """Nodes are given back even when nothing can be written."""
        try:
            self._commit(sync=True)
        except OSError:
            self._journal_is_broken = True
            self._engine.commands.clear()

    def _commit(self, sync: bool = False) -> None:
        engine = self._engine
        for command in engine.commands:
            if isinstance(command, Start):
                self._dispatch.start(command)
            elif isinstance(command, Stop):
                self._dispatch.stop(command)
            elif command.agent.id in self._post.lines:
                self._post.send(command.agent, {"t": "quit"})
        engine.commands.clear()
        if facts := engine.facts:
            engine.facts = []
            self._writer.append(facts)
            self._summary_due = min(self._summary_due, time.monotonic() + 0.2)
            for fact in facts:
                if fact["t"] == "gone":
                    self._backend.agent_left(self._ledger.departed[fact["agent"]])
                elif fact["t"] == "reset":
                    self._dispatch.forget_needs()
        if sync or self._post.has_unsent or self._desk.has_served or self._backend.has_plans:
            self._writer.sync()
            # A successor announces itself before it reads the journal, so it sees this batch or we see it.
            self._check_lease()
            self._desk.acknowledge()
            self._post.flush()
        self._backend.act()

    def _check_lease(self) -> None:
        if not self._lease.is_held():
            raise DeposedError

    def _keep_house(self, now: float) -> None:
        clock = time.monotonic()
        if clock >= self._housekeeping_due:
            self._housekeeping_due = clock + 0.5
            self._check_lease()
            self._writer.sync()
            self._remember_nodes()
            self._give_up_on_the_silent(now)
        if clock >= self._summary_due:
            self._write_summary(is_live=True)
            self._summary_due = clock + max(1, (time.monotonic() - clock) * 50)

    def _give_up_on_the_silent(self, now: float) -> None:
        limit = self._ledger.plan.site.lost_after
        for agent in list(self._ledger.agents.values()):
            if (self._post.silence(agent) or 0) > limit and not self._backend.excuses_silence(agent):
                self._post.read(agent, now)
                if (self._post.silence(agent) or 0) > limit:
                    silent = {
                        "cause": "node_lost",
                        "why": f"{agent.node or 'its node'} was silent for {duration(limit)}",
                    }
                    reason = agent.leaving or silent
                    self._engine.agent_gone(agent, reason["cause"], reason["why"], now, dead=False)

    def _remember_nodes(self) -> None:
        tally = self._ledger.tally
        # A check that every node fails is more likely wrong than all of them.
        if self._memory and not self._ledger.plan.drill and len(tally.nodes) > len(tally.barred):
            for node in tally.barred.values():
                if node.state == SET_ASIDE and not node.remembered and node.name not in self._remembered:
                    self._remembered.add(node.name)
                    with contextlib.suppress(OSError):
                        self._memory.remember(node.name, node.why)

    def _write_summary(self, is_live: bool) -> None:
        summary = summarise(self._ledger, is_live)
        summary |= {"lease": self._lease.number, "position": list(self._writer.position)}
        summary["unconfirmed"] = self._backend.may_have_left_something
        summary["waiting_for"] = self._backend.waiting_for() + self._fences() if is_live else []
        if summary != self._last_summary:
            self._last_summary = {**summary, "notes": list(summary["notes"])}
            records.replace_file(self._folder.summary, records.encode(summary))

    def _fences(self) -> list[str]:
        ledger = self._ledger
        if not any(stage.spec.no_overlap for stage in ledger.stages.values()):
            return []
        nodes = sorted(
            {ledger.departed[name].node for trouble in ledger.troubles.values() for name in trouble.fenced_by}
        )
        if not nodes:
            return []
        remedy = f"if you know that it is, `outlast nodes --forgive {nodes[0]}`"
        return [f"proof that the attempt on {some_of(nodes)} is dead, because of `no_overlap`; {remedy}"]

    def _rest(self, news: bool, reading_took: float) -> None:
        """Briefly while things happen, longer when they do not, and longer too when every agent has work queued."""
        self._pause = QUICKEST if news else min(self._pause * 1.2, 0.05 if self._ledger.plan.held_open else SLOWEST)
        agents = self._ledger.agents.values()
        is_stocked = bool(agents) and all(-agent.free.cpus > 50 * agent.capacity.cpus for agent in agents)
        pause = max(self._pause, 0.05 if is_stocked else 0, 0 if news else reading_took * 20)
        before = time.monotonic()
        self._wake.wait(min(pause, 2))
        self._wake.clear()
        if (overslept := time.monotonic() - before - pause) > 2:
            self._post.make_up_for_pause(overslept)
