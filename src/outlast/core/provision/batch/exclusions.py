"""The nodes that a job keeps off: when it is submitted, and for as long as it waits."""

from __future__ import annotations

from collections.abc import Iterable

from ....protocol.backend import ExcludeNodes, JobPhase, QueueSeen
from ....protocol.causes import NodeState
from ....protocol.facts import JobOrdered
from ....protocol.plan import Stage
from ....protocol.resources import Resources
from ...scheduling.placement import PATIENCE
from ..provisioner import Parts
from .cluster import ClusterTopology

SHUN_LOST_NODE = 300.0  # until the scheduler has noticed for itself
REFUSALS_TO_GIVE_UP = 2  # of a job with exclusions, where the same without them was then taken


class Exclusions:
    """A waiting job is changed where it stands, since a new one would lose its place in the queue."""

    def __init__(self, parts: Parts, cluster: ClusterTopology) -> None:
        self._out, self._fleet, self._state = parts.out, parts.fleet, parts.out.state
        self._cluster, self._supply = cluster, parts.placement.supply
        self._lost_nodes: dict[str, float] = {}
        self._is_in_doubt = False  # a job with exclusions was refused, so the next has none
        self._refusals = 0
        self._current: dict[str, tuple[str, ...]] = {}  # by job, where that has been changed
        self._unchanged: set[str] = set()  # jobs that the scheduler would not change, since the last poll
        self._troubled: frozenset[str] = frozenset()

    def lost_node(self, node: str) -> None:
        self._lost_nodes[node] = self._out.now.steady

    def for_new_job(
        self, stage: Stage, size: Resources, nodes: int, gpus: int, shunned: Iterable[str]
    ) -> tuple[str, ...]:
        if self._is_in_doubt or self._refusals >= REFUSALS_TO_GIVE_UP:
            return ()
        groups = [*self._in_trouble(size, gpus), shunned, self._recently_lost()]
        return self._as_far_as_possible(stage, size, nodes, groups)

    def _recently_lost(self) -> list[str]:
        return [node for node, since in self._lost_nodes.items() if self._out.now.steady - since < SHUN_LOST_NODE]

    def refused(self) -> None:
        """One stale name spoils the list. A job that lands on a bad node is given back."""
        self._is_in_doubt = True

    def answered(self, was_taken: bool, had_any: bool) -> None:
        if was_taken:
            self._refusals = 0 if had_any else self._refusals + self._is_in_doubt
        self._is_in_doubt = False

    def have_changed(self) -> bool:
        """Whether jobs wait, and the nodes in trouble are others than at the last call."""
        stats = self._state.node_history
        before, self._troubled = self._troubled, frozenset([*stats.out_of_service, *stats.sick_gpus])
        return before != self._troubled and any(agent.heard_at is None for agent in self._state.agents.values())

    def not_changed(self, jobs: list[str]) -> None:
        """The scheduler would not change what these waiting jobs exclude."""
        self._unchanged.update(jobs)

    def seen(self, look: QueueSeen) -> None:
        state, changes = self._state, dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]]()
        unchanged, self._unchanged = self._unchanged, set()
        is_any_in_trouble = bool(state.node_history.out_of_service or state.node_history.sick_gpus)
        for key, status in look.jobs.items():
            if status.phase is not JobPhase.PENDING or key not in state.agents:
                continue
            order = state.jobs[key].order
            if order.stage not in state.stages or order.size is None or self._refusals >= REFUSALS_TO_GIVE_UP:
                continue
            if not (is_any_in_trouble or order.excluded or key in self._current):
                continue
            stage = state.stages[order.stage].spec
            wanted = self._for_waiting_job(order, stage, order.size)
            if key in unchanged and not set(wanted).issuperset(order.excluded):
                for name in filter(state.agents.__contains__, order.agents):
                    self._fleet.dismiss(state.agents[name], "its job kept off a node that is at work again")
            elif wanted != self._current.get(key, tuple(order.excluded)):
                self._current[key] = wanted
                changes.setdefault((wanted, self._cluster.options(stage)), []).append(key)
        for (nodes, options), jobs in changes.items():
            self._out.tell_backend(ExcludeNodes(jobs, nodes, options))

    def _for_waiting_job(self, order: JobOrdered, stage: Stage, size: Resources) -> tuple[str, ...]:
        records = self._state.node_history.nodes
        cleared = {name for name in order.excluded if name in records and records[name].since >= order.at}
        kept = [name for name in order.excluded if name not in cleared or not records[name].state.takes_work]
        if self._out.now.wall - order.at > PATIENCE:  # its task would settle for those by now
            kept = [name for name in kept if name in self._recently_lost()]
        return self._as_far_as_possible(stage, size, len(order.agents), [*self._in_trouble(size, None), kept])

    def _in_trouble(self, size: Resources, gpus: int | None) -> list[list[str]]:
        """Those that matter most come first. A job of few GPUs might get only sick ones."""
        stats = self._state.node_history
        quarantined = [node.name for node in stats.in_state(NodeState.QUARANTINED)]
        sick = stats.sick_gpus.items() if size.gpus and gpus else ()
        risky = [node for node, own in sick if (gpus or 0) - len(own) < size.gpus]
        return [[*quarantined, *self._supply.short_of_gpus(size)], list(stats.out_of_service), risky]

    def _as_far_as_possible(
        self, stage: Stage, size: Resources, nodes: int, groups: list[Iterable[str]]
    ) -> tuple[str, ...]:
        """Exclude each group of nodes in turn, unless that would leave the job too few."""
        eligible, excluded = self._cluster.eligible(stage, size), set[str]()
        for more in groups:
            wider = excluded | {node for node in more if node in eligible}
            if len(eligible) - len(wider) >= nodes:
                excluded = wider
        return tuple(sorted(excluded))
