"""Events in; facts and commands out.

The caller journals `facts`, and only then carries out `commands`.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..base import metrics
from ..base.errors import OutlastError
from ..base.records import Json
from ..protocol.plan import Expansion, Plan
from ..protocol.resources import Capacity, Resources
from .blame import Blame
from .breaker import Breaker
from .gates import Gates
from .ledger import Ledger
from .listing import Listing
from .placement import Placement
from .retry import leading_rank, likeness, next_step
from .selection import Choice
from .state import (
    ACTIVE,
    ATTEMPT,
    CANCEL,
    CPU,
    HEALTHY,
    LOG_AT,
    LOG_BYTES,
    MORE,
    PEAK_MB,
    PEER_DONE,
    PEER_FAILED,
    PEER_WARNED,
    SET_ASIDE,
    STARTED,
    SUCCEEDED,
    TASK,
    VOID,
    WAITING,
    WALL,
    Agent,
    Assignment,
    StageState,
    to_spans,
)
from .topology import Topology

FIRST_PORT, PORTS = 20000, 10000  # below the range that the kernel hands out


class Start(NamedTuple):
    agents: list[Agent]
    tasks: list[int]


class Stop(NamedTuple):
    agent: Agent
    task: int
    how: str


class Dismiss(NamedTuple):
    agent: Agent


Command = Start | Stop | Dismiss


class Engine:
    def __init__(self, ledger: Ledger, topology: Topology) -> None:
        self.ledger = ledger
        self.topology = topology
        self.facts: list[Json] = []
        self.commands: list[Command] = []
        self.placement = Placement(ledger, topology, self._assign)
        self.gates = Gates(ledger, self.placement.enqueue)
        self.blame = Blame(ledger, topology, self.record, self._reopened, self._probe_dropped)
        self._breaker = Breaker(ledger, self.record)
        self._listing = Listing(ledger, self.record, lambda task: self._stop(task, VOID))
        self._queues_are_stale = True

    def record(self, fact: Json) -> None:
        self.ledger.apply(fact)
        self.facts.append(fact)

    def note(self, text: str) -> None:
        if text not in self.ledger.notes:
            self.record({"t": "note", "text": text})

    # The run and its stages

    def begin(self, plan: Plan, now: float) -> None:
        self.record({"t": "plan", "plan": plan.to_json(), "at": now})
        for task in [task for task in self.ledger.assigned if not self.ledger.membership[task]]:
            self._stop(task, VOID)
        self._queues_are_stale = True

    def list_stage(self, stage: StageState, found: Expansion, choice: Choice, adds: bool = False) -> None:
        try:
            self._listing.list_stage(stage, found, choice, adds)
        except OutlastError as error:
            self.fail_stage(stage, str(error), bad_input=True)
        self._queues_are_stale = True

    def await_listing(self, stage: StageState, choice: Choice) -> None:
        self._listing.redo_before_listing(stage, choice)
        self._queues_are_stale = True

    def fail_stage(self, stage: StageState, why: str, bad_input: bool) -> None:
        self.record({"t": "stage_error", "stage": stage.spec.name, "why": why, "bad_input": bad_input})

    def cancel(self, tasks: Iterable[int]) -> None:
        chosen = [task for task in tasks if self.ledger.state[task] != SUCCEEDED]
        self.record({"t": "withdrawn", "tasks": to_spans(chosen)})
        for task in chosen:
            if task in self.ledger.assigned:
                self._stop(task, CANCEL)
        self._queues_are_stale = True

    def stop_everything(self) -> None:
        for task in list(self.ledger.assigned):
            self._stop(task, CANCEL)

    def schedule(self, now: float) -> None:
        self.blame.review(now)
        self._breaker.review(now, bool(self.blame.trials))
        self.refresh()
        self.placement.place(now, self._breaker.holds)

    def refresh(self) -> None:
        """Bring the queues up to date with the ledger."""
        if self._queues_are_stale:
            self._queues_are_stale = False
            self.placement.clear()
            self.gates.rebuild()
        self.gates.advance()

    def has_work(self, now: float) -> bool:
        """Whether any attempt is running, or still can."""
        self.refresh()
        if self.ledger.assigned or any(not self.placement.is_stranded(lane) for lane in self.placement.lanes()):
            return True
        self.blame.last_call(now)
        return bool(self.blame.trials)

    # Agents and nodes

    def order(
        self, job: str, agents: list[str], capacity: Capacity, now: float, pool: str = "", node: str = "", **more: Any
    ) -> None:
        fact = {"t": "ordered", "job": job, "agents": agents, "capacity": list(capacity), "pool": pool, "node": node}
        self.record({"once": False, **fact, **more, "at": now})

    def agent_up(self, agent: Agent, hello: Json, now: float) -> None:
        ends_at = min(now, hello["clock"]) + hello["life"] if hello.get("life") else None
        self.record({**hello, "t": "up", "agent": agent.id, "at": now, "ends_at": ends_at})
        self.placement.wake([agent])

    def agent_in_step(self, agent: Agent, holds: list[int], now: float) -> None:
        """The agent now listens to this coordinator, and has said what it holds from the one before."""
        agent.in_step = True
        self.returned(agent, list(agent.tasks.difference(holds)), now)
        for task in holds:
            assignment = self._held(agent, task)
            if how := assignment.stop if assignment else VOID:
                self.commands.append(Stop(agent, task, how))
        self.placement.wake([agent])

    def agent_gone(self, agent: Agent, cause: str, why: str, now: float, dead: bool = True) -> None:
        """`cause` is what its tasks fail with. `dead` is false if it has only gone silent."""
        if agent.gone:
            return
        self.record({"t": "gone", "agent": agent.id, "cause": cause, "why": why, "at": now, "dead": dead})
        self.commands.append(Dismiss(agent))
        unstarted = []
        for task in sorted(agent.tasks):
            assignment = self.ledger.assigned[task]
            is_fenced = not dead and self.ledger.setting(task, "no_overlap")
            if assignment.started is None and len(assignment.agents) == 1 and not is_fenced:
                unstarted.append(task)
            else:
                started = now if assignment.started is None else assignment.started
                result = {"cause": cause, "why": why, "exit": None, "started": started, "wall": max(0, now - started)}
                self._rank_ended(agent, task, result, now)
        self.returned(agent, unstarted, now)

    def agent_dead(self, agent: Agent) -> None:
        if agent.gone and not agent.gone["dead"]:
            self.record({"t": "dead", "agent": agent.id})

    def avoid_node(self, name: str, why: str, now: float) -> None:
        if self.ledger.tally.node(name).state != SET_ASIDE:
            self.record({"t": "node", "node": name, "state": SET_ASIDE, "why": why, "at": now, "remembered": True})

    def forgive_node(self, name: str, now: float) -> None:
        """This is also the user's word that nothing of ours still runs there."""
        for agent in [agent for agent in self.ledger.departed.values() if agent.node == name]:
            self.agent_dead(agent)
        self.record({"t": "node", "node": name, "state": HEALTHY, "why": "forgiven", "at": now, "forgiven": True})

    # Attempts

    def started(self, agent: Agent, rows: Iterable[tuple[int, float]]) -> None:
        if new := [[task, at] for task, at in rows if task in agent.tasks]:
            self.record({"t": "started", "rows": new})

    def returned(self, agent: Agent, tasks: list[int], now: float) -> None:
        """The agent never started these."""
        single = []
        for task in tasks:
            if (assignment := self._held(agent, task)) and len(assignment.agents) == 1:
                single.append(task)
            elif assignment:
                result = {"cause": "not_started", "why": "one node did not start it", "exit": None, "wall": 0}
                self._rank_ended(agent, task, result | {"started": now}, now)
        if single:
            self.record({"t": "returned", "tasks": to_spans(single), "at": now})
            self._requeue(single[::-1], first=True)
            self.placement.wake([agent])

    def succeeded(self, agent: Agent, rows: list[list[Any]], now: float) -> None:
        ledger = self.ledger
        batches: dict[tuple[StageState, Resources], list[list[Any]]] = {}
        unusual = []
        for row in rows:
            task = row[TASK]
            assignment = ledger.assigned[task] if task in agent.tasks else None
            if assignment is None or assignment.stop or len(assignment.agents) > 1:
                unusual.append(row)
            elif ledger.attempts[task] == row[ATTEMPT]:
                batches.setdefault((ledger.stage_of[task], assignment.size), []).append(row)
        for batch in batches.values():
            self._accept(agent, batch, now)
        for row in unusual:
            result = {"cause": None, "exit": 0, "started": row[STARTED], "wall": row[WALL], "row": row}
            self.ended(agent, row[TASK], row[ATTEMPT], result, now)

    def ended(self, agent: Agent, task: int, attempt: int, result: Json, now: float) -> None:
        """One rank's result. Its `cause` is None if it succeeded, and then it has a `row`."""
        if task >= len(self.ledger.ids) or self.ledger.attempts[task] != attempt:
            return
        if self._held(agent, task):
            self._rank_ended(agent, task, result, now)
        elif result["cause"] is None and self._was_given_up_for_lost(agent, task):
            self._accept(agent, [result["row"]], now, late=True)
            self._queues_are_stale = True

    def _was_given_up_for_lost(self, agent: Agent, task: int) -> bool:
        """A late success counts only while no newer attempt can have touched the task's files."""
        trouble = self.ledger.troubles.get(task)
        return bool(
            agent.gone
            and trouble
            and trouble.lost_with == agent.id
            and task not in self.ledger.assigned
            and self.ledger.membership[task]
        )

    def _held(self, agent: Agent, task: int) -> Assignment | None:
        assignment = self.ledger.assigned.get(task) if task in agent.tasks else None
        return None if assignment is None or agent.id in (assignment.ranks or ()) else assignment

    def _rank_ended(self, agent: Agent, task: int, result: Json, now: float) -> None:
        assignment = self.ledger.assigned[task]
        if agent.id in (assignment.ranks or ()):
            return
        results = {**(assignment.ranks or {}), agent.id: result}
        if len(results) == len(assignment.agents):
            self._conclude(task, assignment, results, now)
            return
        self.record({"t": "rank", "task": task, "agent": agent.id, "result": result})
        if assignment.stop in (CANCEL, VOID, PEER_FAILED):
            return
        if result.get("resume"):
            self._stop(task, PEER_WARNED)
        elif result["cause"]:
            self._stop(task, PEER_FAILED)
        elif agent is assignment.agents[0] and self.ledger.stage_of[task].spec.launch == "head":
            # srun exits 0 when a node dies under it, so each node must answer before this is a success.
            self._stop(task, PEER_DONE)

    def _conclude(self, task: int, assignment: Assignment, results: dict[str, Json], now: float) -> None:
        agents = {agent.id: agent for agent in assignment.agents}
        self.placement.wake(assignment.agents)
        first = assignment.agents[0]
        leader = leading_rank(results)
        more: Json = {}
        if len(agents) > 1:
            more["ranks"] = [{"agent": name, "log": _log_of(results[name])} for name in agents]
        if leader is None and assignment.stop != VOID:
            self._accept(first, [_joint_row([results[name] for name in agents])], now, **more)
            return
        agent = agents[leader or first.id]
        result = {key: value for key, value in results[agent.id].items() if key != "row"}
        if assignment.stop == VOID:
            result |= {"cause": "cancelled", "why": "the recipe no longer wants this attempt", "resume": False}
        elif assignment.stop == CANCEL and result["cause"] in ("node_lost", "preempted"):
            result |= {"cause": "cancelled", "why": "it was cancelled", "resume": False}
        failure = result | more | {"t": "failed", "task": task, "attempt": self.ledger.attempts[task], "at": now}
        failure |= {"agent": agent.id, "node": agent.node, "once": agent.once, "log": _log_of(results[agent.id])}
        failure["likeness"] = likeness(failure, self.ledger.params(task), agent.node)
        failure |= next_step(self.ledger, self.topology, task, assignment.size, failure)
        silent = [name for name, member in agents.items() if member.gone and not member.gone["dead"]]
        if silent and self.ledger.setting(task, "no_overlap"):
            failure["fenced_by"] = silent
        self._fail(failure, now)

    def _accept(self, agent: Agent, rows: list[list[Any]], now: float, **more: Any) -> None:
        troubles = self.ledger.troubles
        recovered = [row[TASK] for row in rows if row[TASK] in troubles] if troubles else []
        self.record({"t": "succeeded", "agent": agent.id, "rows": rows, "at": now, **more})
        if not self._queues_are_stale:
            self.gates.succeeded(row[TASK] for row in rows)
        self.placement.wake([agent])
        for task in recovered:
            self.blame.after_recovery(task, now)

    def _fail(self, failure: Json, now: float) -> None:
        self.record(failure)
        self._queues_are_stale |= "grown" in failure
        if failure["again"]:
            self._requeue([failure["task"]])
        elif not self._queues_are_stale:
            self.gates.failed(failure["task"])
        self.blame.after_failure(failure["node"], now)
        self._breaker.after_failure(failure, self.placement.lanes)

    def _requeue(self, tasks: list[int], first: bool = False) -> None:
        for task in () if self._queues_are_stale else filter(self.gates.is_open, tasks):
            self.placement.enqueue(self.ledger.stage_of[task], [task], first)

    def _reopened(self, tasks: list[int]) -> None:
        self._queues_are_stale |= bool(tasks) and self.gates.has_skipped_anything()
        self._requeue(tasks)

    def _probe_dropped(self, task: int) -> None:
        self.placement.remove(task)
        self.gates.failed(task)

    def _stop(self, task: int, how: str) -> None:
        assignment = self.ledger.assigned[task]
        if assignment.stop not in (how, VOID):
            self.record({"t": "stopping", "task": task, "how": how})
            self.commands += [Stop(agent, task, how) for agent in assignment.agents if self._held(agent, task)]

    def _assign(self, agents: list[Agent], tasks: list[int], size: Resources) -> None:
        assert all(self.ledger.state[task] == WAITING and self.ledger.membership[task] == ACTIVE for task in tasks)
        fact = {"t": "assigned", "agents": [a.id for a in agents], "tasks": to_spans(tasks), "size": size.to_json()}
        self.record(fact | {"port": self._free_port(tasks[0])} if len(agents) > 1 else fact)
        self.commands.append(Start(agents, tasks))

    def _free_port(self, task: int) -> int:
        taken = {assignment.port for assignment in self.ledger.assigned.values()}
        offset = zlib.crc32(f"{self.ledger.plan.session}/{task}/{self.ledger.attempts[task]}".encode())
        return next(port for step in range(PORTS) if (port := FIRST_PORT + (offset + step) % PORTS) not in taken)


def _log_of(result: Json) -> list[int] | None:
    return [result["row"][LOG_AT], result["row"][LOG_BYTES]] if "row" in result else result.get("log")


def _joint_row(results: list[Json]) -> list[Any]:
    """The first rank's row, with what the other ranks used and reported."""
    rows = [result["row"] for result in results]
    joint = rows[0][:MORE]
    joint[CPU] = sum(row[CPU] for row in rows)
    joint[PEAK_MB] = max(row[PEAK_MB] or 0 for row in rows) or None
    more, total = dict(*rows[0][MORE:]), dict[str, Any]()
    for row in reversed(rows):
        metrics.fold(total, dict(*row[MORE:]).get("metrics", {}))
    if total:
        more["metrics"] = total
    return [*joint, more] if more else joint
