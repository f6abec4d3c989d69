"""The tasks that may start, in the order in which they will."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from ...base.compact.spans import ranges_of
from ...protocol.causes import EndKind
from ...protocol.plan import Stage
from ...protocol.resources import Resources
from ..graph.dependencies import Changes, Dependencies
from ..graph.selection import is_held
from ..state.records import RUNNING, StageState
from ..state.run import RunState
from .topology import Topology

_NOT_QUEUED, _FRESH, _RETRY, _HELD = range(4)
_FIRST_BATCH = 16
_GOLDEN_RATIO = 0.618034  # its steps never fall in with the period of a matrix's inner axes, as even steps would


class TaskLine:
    """Its methods are those of a `deque`."""

    def __init__(self, tasks: Iterable[int] = ()) -> None:
        self._front = array("I")  # backwards
        self._back = array("I", tasks)

    def __len__(self) -> int:
        return len(self._front) + len(self._back)

    def __iter__(self) -> Iterator[int]:
        return chain(reversed(self._front), self._back)

    def append(self, task: int) -> None:
        self._back.append(task)

    def appendleft(self, task: int) -> None:
        self._front.append(task)

    def popleft(self) -> int:
        if not self._front:
            self._front, self._back = self._back, self._front
            self._front.reverse()
        return self._front.pop()


@dataclass
class Refusal:
    """The site will not run a job for a queue's tasks. Times are on the steady clock."""

    since: float
    message: str = ""  # to end the run with
    end: EndKind = EndKind.REFUSED
    waiting: str = ""  # for `status`
    is_at_submission: bool = False
    at: float = 0  # the latest, by the time of day
    tries: int = 0
    not_before: float = 0
    is_final: bool = False  # it is still asked again, but the run does not wait for that


class ReadyQueue:
    """A stage's ready tasks of one size and priority. Only `ReadyQueues` changes which they are."""

    def __init__(self, stage: StageState, asked: Resources | None, priority: int, variant: str, number: int) -> None:
        self.stage = stage
        self.variant = variant  # for `StageState.variant`, where its tasks have a `checkpoint` of their own
        self.asked = asked  # None for the stage's own `resources`
        self.priority = priority
        self.number = number  # among equals, the queue that was made first goes first
        self.size = stage.size_for(asked)
        self.pool = ""
        self.retries: OrderedDict[int, None] = OrderedDict()  # those that have failed before
        self.line = TaskLine()  # the fresh ones
        self.removed: set[int] = set()  # still in the line, since taking them out would cost its whole length
        self.refusal: Refusal | None = None

    def __len__(self) -> int:
        return self.fresh_count + len(self.retries)

    @property
    def spec(self) -> Stage:
        return self.stage.variant(self.variant) if self.variant else self.stage.spec

    def retries_in_order(self) -> Iterator[int]:
        """The caller may remove those that it has been given. It seldom gets far, so they are copied in batches."""
        passed = 0
        while batch := list(itertools.islice(self.retries, passed, 2 * passed + _FIRST_BATCH)):
            yield from batch
            passed += sum(task in self.retries for task in batch)

    @property
    def fresh_count(self) -> int:
        return len(self.line) - len(self.removed)

    @property
    def room(self) -> int:
        """How many more may start, by `max_parallel`, by an outage and by the stage's `not_before`."""
        stage, count = self.stage, len(self)
        if stage.is_early:
            return 0
        if stage.probes is not None:
            count = self.fresh_allowed + sum(task in self.retries for task in stage.probes)
        if (limit := stage.spec.max_parallel) is None:
            return count
        return max(0, min(count, limit - stage.counts[RUNNING] - len(stage.fenced)))

    @property
    def fresh_allowed(self) -> int:
        """In an outage, only the probes at the head of the line."""
        if (probes := self.stage.probes) is None:
            return self.fresh_count
        line = (task for task in self.line if task not in self.removed)
        return len(list(itertools.takewhile(probes.__contains__, line)))

    @property
    def next_fresh(self) -> int | None:
        return next((task for task in self.line if task not in self.removed), None)

    def fresh(self) -> array[int]:
        return array("I", (task for task in self.line if task not in self.removed))


class ReadyQueues:
    """Holds each ready task exactly once. Adding or dropping one takes the same time however many there are."""

    def __init__(self, state: RunState, dependencies: Dependencies, topology: Topology) -> None:
        self._state = state
        self._dependencies = dependencies
        self._topology = topology
        self._queues: dict[StageState, dict[tuple[Resources | None, int, str], ReadyQueue]] = {}
        self._filled: dict[ReadyQueue, None] = {}  # all with tasks, and some that had. The first to start is last
        self._is_sorted, self._escalations = True, state.escalations
        self._made = 0
        self._queued = bytearray()  # by task
        self._queue_of: dict[int, ReadyQueue] = {}  # for those with a size or a priority of their own
        self.held: Counter[StageState] = Counter()  # ready tasks that are in no queue, since the user holds them

    def active(self) -> list[ReadyQueue]:
        """Those with work: by priority; then large tasks first, so that small ones fill the gaps; then later stages."""
        return list(self.in_order())

    def in_order(self) -> Iterator[ReadyQueue]:
        """As `active`, but lazy, so that it costs only for the queues that are taken."""
        if self._state.is_over_budget:
            return iter(())
        if self._escalations != self._state.escalations:
            self._escalations = self._state.escalations
            for queue in (queue for queue in self.every() if queue.stage.size_for(queue.asked) != queue.size):
                self._resize(queue)
        if not self._is_sorted:
            self._filled = dict.fromkeys(sorted(filter(len, self._filled), key=_precedence))
            self._is_sorted = True
        while self._filled and not len(next(reversed(self._filled))):
            self._filled.popitem()
        return (queue for queue in reversed(self._filled) if len(queue) and not queue.stage.halted)

    def _note_filled(self, queue: ReadyQueue) -> None:
        if queue not in self._filled:
            self._filled[queue], self._is_sorted = None, False

    def every(self) -> list[ReadyQueue]:
        return [queue for queues in self._queues.values() for queue in queues.values()]

    def update(self, changes: Changes) -> None:
        self._queued += bytes(len(self._state.ids) - len(self._queued))
        for stage in changes.stages:
            self._empty(stage)
            self._fill(stage, self._dependencies.ready_tasks(stage))
        for task in changes.tasks:
            self._update_task(task)

    def clear(self) -> None:
        """For a new plan."""
        self._queues, self._queue_of, self._queued, self.held = {}, {}, bytearray(), Counter()
        self._filled = {}

    def revise(self, stage: StageState) -> None:
        """For a new spec or site, of which the site's refusals so far say nothing."""
        for queue in self._queues.get(stage, {}).values():
            self._resize(queue)
            queue.refusal = None

    @property
    def held_count(self) -> int:
        return sum(count for stage, count in self.held.items() if not stage.halted)

    def put_first(self, tasks: list[int]) -> None:
        """For tasks that an agent gave back, and that have waited longest."""
        self._queued += bytes(len(self._state.ids) - len(self._queued))
        for task in reversed(tasks):
            self._update_task(task, first=True)

    def is_queued(self, task: int) -> bool:
        return self._queued[task] in (_FRESH, _RETRY)

    def put_sample_first(self, queue: ReadyQueue, count: int, first_step: int = 0) -> list[int]:
        """Up to that many fresh tasks from across the queue. Another `first_step` gives others."""
        tasks, steps = queue.fresh(), range(first_step, first_step + count)
        places = {int(len(tasks) * (0.999 + step * _GOLDEN_RATIO) % len(tasks)) for step in steps}
        sample = [tasks[place] for place in sorted(places)]
        queue.line = TaskLine(
            itertools.chain(sample, (task for place, task in enumerate(tasks) if place not in places))
        )
        queue.removed.clear()
        return sample

    def take_fresh(self, queue: ReadyQueue, count: int) -> list[int]:
        tasks: list[int] = []
        while len(tasks) < count:
            task = queue.line.popleft()
            if task in queue.removed:
                queue.removed.remove(task)
            else:
                self._queued[task] = _NOT_QUEUED
                tasks.append(task)
        return tasks

    def remove(self, task: int) -> None:
        if self._queued[task] == _HELD:
            self.held[self._state.stage_of[task]] -= 1
        elif self._queued[task] == _RETRY:
            del self._queue_holding(task).retries[task]
        else:
            self._queue_holding(task).removed.add(task)
        self._queued[task] = _NOT_QUEUED

    def _update_task(self, task: int, first: bool = False) -> None:
        state, is_ready = self._state, self._dependencies.is_ready(task)
        if not is_ready or (state.holds and is_held(state, task)):
            if self._queued[task]:
                self.remove(task)
            if is_ready:
                self._queued[task] = _HELD
                self.held[state.stage_of[task]] += 1
            return
        variant = state.details_of(task).get("spec", "")
        if variant and not state.spec(task).checkpoint:  # only a checkpoint changes which jobs would do
            variant = ""
        queue = self._queue_for(state.stage_of[task], state.own_size(task), state.priority.get(task, 0), variant)
        kind = _RETRY if task in self._state.retry_states else _FRESH
        if self._queued[task] == kind and self._queue_holding(task) is queue:
            return
        if self._queued[task]:
            self.remove(task)
        self._add(task, queue, kind, first)

    def _add(self, task: int, queue: ReadyQueue, kind: int, first: bool = False) -> None:
        self._queued[task] = kind
        self._note_filled(queue)
        if queue.asked is None and not queue.priority and not queue.variant:
            self._queue_of.pop(task, None)
        else:
            self._queue_of[task] = queue
        if kind == _RETRY:
            queue.retries[task] = None
        elif task in queue.removed:
            queue.removed.remove(task)
        elif first:
            queue.line.appendleft(task)
        else:
            queue.line.append(task)

    def _fill(self, stage: StageState, tasks: Iterable[int]) -> None:
        state, queued, usual = self._state, self._queued, self._queue_for(stage, None, 0)
        is_steered = bool(state.holds or state.priority)
        has_details = bool(state.details)
        for task in tasks:
            is_special = is_steered or (has_details and task in state.details)
            if is_special or task in state.retry_states or task in self._queue_of:
                self._update_task(task)
            else:  # the same, but quick enough for millions
                queued[task] = _FRESH
                usual.line.append(task)
        if len(usual):
            self._note_filled(usual)

    def _empty(self, stage: StageState) -> None:
        for queue in self._queues.get(stage, {}).values():
            for task in itertools.chain(queue.line, queue.retries):
                self._queued[task] = _NOT_QUEUED
            queue.line, queue.removed, queue.retries = TaskLine(), set(), OrderedDict()
        if self.held.pop(stage, 0):
            for span in ranges_of(stage.known):
                self._queued[span.start : span.stop] = bytes(len(span))

    def _queue_holding(self, task: int) -> ReadyQueue:
        return self._queue_of[task] if task in self._queue_of else self._queues[self._state.stage_of[task]][None, 0, ""]

    def _queue_for(self, stage: StageState, asked: Resources | None, priority: int, variant: str = "") -> ReadyQueue:
        queues, key = self._queues.setdefault(stage, {}), (asked, priority, variant)
        if key not in queues:
            self._made += 1
            queues[key] = ReadyQueue(stage, asked, priority, variant, self._made)
            self._resize(queues[key])
        return queues[key]

    def _resize(self, queue: ReadyQueue) -> None:
        self._is_sorted &= queue not in self._filled
        queue.size = queue.stage.size_for(queue.asked)
        queue.pool = self._topology.pool(queue.stage.spec, queue.size)


def _precedence(queue: ReadyQueue) -> tuple[float, ...]:
    """The highest starts first."""
    size, depth = queue.size, queue.stage.place if queue.stage.spec.needs else 0
    # Stages that keep workers on GPUs go one after another, since taking turns would load each worker anew.
    is_loaded = bool(size.gpus) and queue.stage.spec.stays_loaded
    order = (1, -queue.stage.place) if is_loaded else (0, depth)
    return queue.priority, size.nodes, size.gpus, size.cpus, size.mem or 0, *order, -queue.number
