"""A run's state, built only by applying facts.

Facts hold decisions as well as observations, so a journal replays to the same state under any later policy.
Per-task state is kept in columns, indexed by task number; only tasks in flight or in trouble have an object.
"""

from __future__ import annotations

import zlib
from array import array
from collections import Counter, deque
from typing import Any

from ..base.records import Json
from ..protocol.plan import Plan, Stage, TaskDetails
from ..protocol.resources import Capacity, Resources
from .selection import full_params
from .state import (
    ACTIVE,
    ATTEMPT,
    FAILED,
    HEALTHY,
    LISTED,
    MORE,
    RUNNING,
    SUCCEEDED,
    TASK,
    UNLISTED,
    WAITING,
    WALL,
    Agent,
    Assignment,
    Failure,
    StageState,
    Trouble,
    from_spans,
    ranges_of,
)
from .tally import BLAMABLE, Tally

_DEACTIVATE = bytes.maketrans(bytes([ACTIVE]), bytes([LISTED]))
_ENLIST = bytes.maketrans(bytes([UNLISTED]), bytes([LISTED]))


class Ledger:
    def __init__(self) -> None:
        self.plan = Plan("", [])
        self.stages: dict[str, StageState] = {}
        self._retired_stages: dict[str, StageState] = {}
        self.ids: list[str] = []
        self.stage_of: list[StageState] = []
        self.state = bytearray()
        self.membership = bytearray()
        self.attempts = array("I")
        self.ran_with = array("I")  # digest of the script that succeeded
        self.details: dict[int, TaskDetails] = {}
        self.metrics: dict[int, Json] = {}
        self.generation: dict[int, int] = {}  # how often it was started afresh
        self.unpublished: dict[int, Json] = {}
        self.output_bytes: dict[int, int] = {}
        self.assigned: dict[int, Assignment] = {}
        self.troubles: dict[int, Trouble] = {}
        self.groups: dict[tuple[str, str], dict[int, None]] = {}  # failed tasks, by stage and likeness
        self.recent_failures: deque[Json] = deque(maxlen=5)
        self.agents: dict[str, Agent] = {}  # ordered or up
        self.departed: dict[str, Agent] = {}
        self.jobs: dict[str, Json] = {}
        self.tally = Tally()
        self.notes: list[str] = []
        self.began: float = 0
        self.ending: Json | None = None
        self.lease = self.first_lease = 0  # the latest, and the one under which the latest plan began
        self.is_closed = False  # the program that held the run open has added its last task
        self.withdrew = False  # `cancel --only` has taken tasks out of the latest run
        self.barren_leases = 0  # coordinators in a row that died young with nothing finished
        self._opened_at: float = 0

    def apply(self, fact: Json) -> None:
        getattr(self, "_on_" + fact["t"])(fact)

    def every_stage(self) -> list[StageState]:
        """With those that have left the recipe, since they may come back."""
        return [*self.stages.values(), *self._retired_stages.values()]

    def params(self, task: int) -> dict[str, str]:
        return full_params(self.ids[task], self.details.get(task))

    def setting(self, task: int, key: str) -> Any:
        """A stage key, or the task's own value for it."""
        details: Any = self.details.get(task)
        return details[key] if details and key in details else getattr(self.stage_of[task].spec, key)

    def asked_size(self, task: int) -> Resources:
        details = self.details.get(task)
        if details and "resources" in details:
            return Resources(**details["resources"])
        return self.stage_of[task].spec.resources

    def size(self, task: int) -> Resources:
        """What the task's next attempt gets, after its own and its stage's escalations."""
        size = self.asked_size(task)
        learned = self.stage_of[task].learned
        return learned.get(size, size) if learned else size

    def digest(self, task: int) -> int:
        details = self.details.get(task)
        if details and "run" in details:
            return zlib.crc32(details["run"].encode(errors="surrogateescape"))
        beside_key = details.get("params") if details else None
        digest = self.stage_of[task].digest
        return zlib.crc32(repr(sorted(beside_key.items())).encode(), digest) if beside_key else digest

    def set_state(self, task: int, state: int) -> None:
        if self.membership[task]:
            counts = self.stage_of[task].counts
            counts[self.state[task]] -= 1
            counts[state] += 1
        self.state[task] = state

    # The run

    def _on_open(self, fact: Json) -> None:
        self.barren_leases = self.barren_leases + 1 if fact["at"] - self._opened_at < 60 else 0
        self._opened_at, self.lease = fact["at"], fact["lease"]

    def _on_plan(self, fact: Json) -> None:
        self.plan = Plan.from_json(fact["plan"])
        self.began, self.ending, self.notes, self.barren_leases = fact["at"], None, [], 0
        self.tally, self.withdrew = Tally(), False
        self.first_lease, self.is_closed = self.lease, False
        self.recent_failures.clear()
        self.membership = self.membership.translate(_DEACTIVATE)
        self._retired_stages.update(self.stages)
        self.stages = {}
        for spec in self.plan.stages:
            self._take_up(spec)
        for stage in self._retired_stages.values():
            self._clear_members(stage)

    def _take_up(self, spec: Stage) -> None:
        old = self._retired_stages.pop(spec.name, None)
        stage = self.stages[spec.name] = old or StageState(spec)
        if old and (old.spec.resources, old.spec.sizing) != (spec.resources, spec.sizing):
            stage.learned = {}
        stage.spec, stage.digest = spec, spec.digest
        stage.listed, stage.wanted, stage.error, stage.halted = False, True, None, None
        stage.successes, stage.mean_wall, stage.longest_wall = 0, 0, 0

    def _on_note(self, fact: Json) -> None:
        self.notes.append(fact["text"])

    def _on_closed(self, fact: Json) -> None:
        self.is_closed = True

    def _on_end(self, fact: Json) -> None:
        self.ending = fact

    # Stages

    def _clear_members(self, stage: StageState) -> None:
        for task in stage.members:
            self.membership[task] = UNLISTED
        stage.members, stage.counts = array("I"), [0] * len(stage.counts)

    def _on_tasks(self, fact: Json) -> None:
        count = len(fact["ids"])
        self.stages[fact["stage"]].known += (len(self.ids), len(self.ids) + count)
        self.ids += fact["ids"]
        self.stage_of += [self.stages[fact["stage"]]] * count
        self.state += bytes(count)
        self.membership += bytes(count)
        self.attempts.extend(array("I", [0]) * count)
        self.ran_with.extend(array("I", [0]) * count)

    def _on_listed(self, fact: Json) -> None:
        stage = self.stages[fact["stage"]]
        if not fact.get("adds"):
            self._clear_members(stage)
        stage.listed = True
        stage.merged = stage.merged and stage.shard_sets == fact["shard_sets"]
        stage.shard_sets = fact["shard_sets"]
        for span in ranges_of(fact["members"]):
            is_all_new = self.membership.count(UNLISTED, span.start, span.stop) == len(span)
            joining = span if is_all_new else [task for task in span if not self.membership[task]]
            stage.members.extend(joining)
            for state, count in Counter(map(self.state.__getitem__, joining)).items():
                stage.counts[state] += count
            self.membership[span.start : span.stop] = self.membership[span.start : span.stop].translate(_ENLIST)
        for span in ranges_of(fact["active"]):
            self.membership[span.start : span.stop] = bytes([ACTIVE]) * len(span)
        for task, details in fact["details"]:
            if details:
                self.details[task] = details
            else:
                del self.details[task]

    def _on_passed_over(self, fact: Json) -> None:
        self.stages[fact["stage"]].wanted = False

    def _on_reset(self, fact: Json) -> None:
        for task in from_spans(fact["tasks"]):
            if self.state[task] != RUNNING:
                self._reopen(task)
            fenced_by = self.troubles.pop(task).fenced_by if task in self.troubles else None
            if fenced_by:
                self.troubles[task] = Trouble(fenced_by=fenced_by)
            if fact["afresh"] and self.attempts[task]:
                self.generation[task] = self.generation.get(task, 0) + 1
                self.metrics.pop(task, None)
            self.stage_of[task].merged = False

    def _on_withdrawn(self, fact: Json) -> None:
        self.withdrew = True
        for task in from_spans(fact["tasks"]):
            self.membership[task] = min(self.membership[task], LISTED)

    def _on_stage_error(self, fact: Json) -> None:
        self.stages[fact["stage"]].error = fact

    def _on_halted(self, fact: Json) -> None:
        self.stages[fact["stage"]].halted = fact["why"]

    def _on_merged(self, fact: Json) -> None:
        self.stages[fact["stage"]].merged = fact["done"]

    def _on_published(self, fact: Json) -> None:
        for task in fact["tasks"]:
            del self.unpublished[task]

    # Agents and nodes

    def _on_ordered(self, fact: Json) -> None:
        self.jobs[fact["job"]] = dict(fact)
        for name in fact["agents"]:
            capacity = Capacity(*fact["capacity"])
            self.agents[name] = Agent(name, fact["job"], fact["pool"], capacity, fact["at"], fact["once"], fact["node"])

    def _on_submitted(self, fact: Json) -> None:
        self.jobs[fact["job"]].update(id=fact["id"], cluster=fact.get("cluster"))

    def _on_up(self, fact: Json) -> None:
        agent = self.agents[fact["agent"]]
        agent.hello, agent.node, agent.ends_at = fact, fact["node"], fact["ends_at"]
        agent.up_at = agent.idle_since = fact["at"]
        agent.capacity = agent.free = Capacity(*fact["capacity"])
        self.tally.node(agent.node)

    def _on_cursor(self, fact: Json) -> None:
        (self.agents.get(fact["agent"]) or self.departed[fact["agent"]]).cursor = fact["offset"]

    def _on_gone(self, fact: Json) -> None:
        agent = self.departed[fact["agent"]] = self.agents.pop(fact["agent"])
        agent.gone = dict(fact)

    def _on_dead(self, fact: Json) -> None:
        gone = self.departed[fact["agent"]].gone
        assert gone is not None
        gone["dead"] = True
        for trouble in self.troubles.values():
            trouble.fenced_by.discard(fact["agent"])

    def _on_node(self, fact: Json) -> None:
        node = self.tally.node(fact["node"])
        if fact["state"] == HEALTHY:
            node.judged_to = node.attempts
            node.acquittals += fact.get("acquitted", False)
        if fact.get("forgiven"):
            self.tally.clear(node)
        self.tally.set_state(node, fact["state"])
        node.since, node.why, node.remembered = fact["at"], fact["why"], fact.get("remembered", False)

    # Attempts

    def _on_assigned(self, fact: Json) -> None:
        agents = tuple(self.agents[name] for name in fact["agents"])
        size, port = Resources(**fact["size"]), fact.get("port")
        tasks = list(from_spans(fact["tasks"]))
        assigned, attempts, state = self.assigned, self.attempts, self.state
        for task in tasks:
            assigned[task] = Assignment(agents, size, None, port)
            attempts[task] += 1
            state[task] = RUNNING
        counts = self.stage_of[tasks[0]].counts
        counts[WAITING] -= len(tasks)
        counts[RUNNING] += len(tasks)
        for agent in agents:
            agent.tasks.update(tasks)
            agent.free = agent.free.less(size, len(tasks))
            agent.used = True

    def _on_started(self, fact: Json) -> None:
        for task, at in fact["rows"]:
            self.assigned[task].started = at

    def _on_stopping(self, fact: Json) -> None:
        self.assigned[fact["task"]].stop = fact["how"]

    def _on_rank(self, fact: Json) -> None:
        assignment = self.assigned[fact["task"]]
        assignment.ranks = {**(assignment.ranks or {}), fact["agent"]: fact["result"]}

    def _on_returned(self, fact: Json) -> None:
        for task in from_spans(fact["tasks"]):
            for agent in self._unassign(task, fact["at"]).agents:
                agent.success_streak = 0
            self.attempts[task] -= 1
            self.set_state(task, WAITING)

    def _unassign(self, task: int, at: float) -> Assignment:
        assignment = self.assigned.pop(task)
        for agent in assignment.agents:
            agent.tasks.remove(task)
            agent.free = agent.free.less(assignment.size, -1)
            agent.idle_since = at
        return assignment

    def _on_succeeded(self, fact: Json) -> None:
        """Successes of one stage, of one size, from one agent. This is the path that a million tasks take."""
        rows = fact["rows"]
        agent = self.agents.get(fact["agent"]) or self.departed[fact["agent"]]
        first = rows[0][TASK]
        stage = self.stage_of[first]
        if fact.get("late") or len(self.assigned[first].agents) > 1 or not self.membership[first]:
            if first in self.assigned:
                self._unassign(first, fact["at"])
            self._reopen(first)
            self.set_state(first, SUCCEEDED)
        else:
            agent.free = agent.free.less(self.assigned[first].size, -len(rows))
            agent.idle_since = fact["at"]
            assigned, state, held = self.assigned, self.state, agent.tasks
            for row in rows:
                task = row[TASK]
                del assigned[task]
                held.remove(task)
                state[task] = SUCCEEDED
            stage.counts[RUNNING] -= len(rows)
            stage.counts[SUCCEEDED] += len(rows)
        self._learn_from(rows, stage, agent)

    def _learn_from(self, rows: list[list[Any]], stage: StageState, agent: Agent) -> None:
        retried = 0
        ran_with, details, troubles = self.ran_with, self.details, self.troubles
        for row in rows:
            task = row[TASK]
            ran_with[task] = self.digest(task) if details else stage.digest
            if troubles and task in troubles:
                retried += 1
                self.tally.recovered(task, agent.node)
                del troubles[task]
            if len(row) > MORE:
                if row[MORE].get("metrics"):
                    self.metrics[task] = row[MORE]["metrics"]
                if output := row[MORE].get("output"):
                    self.unpublished[task] = {"agent": agent.id, "attempt": row[ATTEMPT], "output": output}
                    self.output_bytes[task] = row[MORE].get("bytes", 0)
        walls = [row[WALL] for row in rows]
        stage.successes += len(rows)
        weight = max(len(rows) / stage.successes, min(len(rows) / 50, 1))
        stage.mean_wall += (sum(walls) / len(rows) - stage.mean_wall) * weight
        stage.longest_wall = max(stage.longest_wall, *walls)
        agent.success_streak += len(rows)
        self.tally.successes(agent.node, stage.spec.name, len(rows), len(rows) - retried)
        self.barren_leases = 0

    def _on_failed(self, fact: Json) -> None:
        task, cause, stage = fact["task"], fact["cause"], self.stage_of[fact["task"]]
        assignment = self._unassign(task, fact["at"])
        for agent in assignment.agents:
            agent.success_streak = 0
        trouble = self.troubles.setdefault(task, Trouble())
        if cause in BLAMABLE and not fact.get("resumes") and not fact.get("grown"):
            is_first = not any(failure.cause in BLAMABLE for failure in trouble.failures)
            self.tally.failure(fact["node"], stage.spec.name, task, cause, is_first)
        whole = fact.get("whole_allocation", False)
        trouble.failures.append(Failure(fact["node"], cause, fact["likeness"], fact["budget"], whole))
        trouble.avoid, trouble.insist = frozenset(fact.get("avoid", ())), fact.get("insist", False)
        trouble.since, trouble.not_before = fact["at"], fact["at"] + fact.get("delay", 0)
        trouble.probing = None
        trouble.lost_with = fact["agent"] if cause == "node_lost" and "ranks" not in fact else None
        trouble.fenced_by.update(fact.get("fenced_by", ()))
        if "grown" in fact:
            stage.learned[self.asked_size(task)] = Resources(**fact["grown"])
        self.set_state(task, WAITING if fact["again"] else FAILED)
        if not fact["again"]:
            trouble.group = (stage.spec.name, fact["likeness"])
            trouble.last = fact
            self.groups.setdefault(trouble.group, {})[task] = None
        if cause != "cancelled":
            self.recent_failures.append(fact)
        self.barren_leases = 0

    def _on_probe(self, fact: Json) -> None:
        trouble = self.troubles[fact["task"]]
        trouble.avoid, trouble.insist, trouble.since = trouble.avoid | {fact["node"]}, True, fact["at"]
        trouble.probing = fact["node"]
        self._reopen(fact["task"])

    def _on_probe_dropped(self, fact: Json) -> None:
        self.troubles[fact["task"]].probing = None
        self.set_state(fact["task"], FAILED)
        trouble = self.troubles[fact["task"]]
        if trouble.group:
            self.groups[trouble.group][fact["task"]] = None

    def _on_refunded(self, fact: Json) -> None:
        for task in fact["tasks"]:
            trouble = self.troubles.get(task)
            for failure in trouble.failures if trouble else ():
                if failure.node == fact["node"] and failure.cause in BLAMABLE:
                    failure.cause, failure.budget = "node_fault", None
            if trouble and trouble.probing == fact["node"]:
                trouble.probing = None
        for task in fact["reopened"]:
            self._reopen(task)

    def _reopen(self, task: int) -> None:
        trouble = self.troubles.get(task)
        if trouble and trouble.group:
            self.groups[trouble.group].pop(task, None)
        self.set_state(task, WAITING)

    def _on_injected(self, fact: Json) -> None:
        """Only a drill, which follows the journal, cares."""
