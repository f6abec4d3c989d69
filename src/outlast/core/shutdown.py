"""The end of a run: stop what runs, give back every node, and check that it is gone."""

from __future__ import annotations

from ..base.text import some_of
from ..protocol.backend import ShutDownDone
from ..protocol.causes import Cause, EndKind, NodeState, StopKind
from ..protocol.facts import RunEnded
from ..protocol.messages import Departure
from .decisions import Recorder, RunMustEnd
from .execution.attempts import Attempts
from .execution.fleet import Fleet
from .provision.provisioner import Provisioner
from .scheduling.ready import ReadyQueue
from .scheduling.topology import Topology
from .state.run import RunState

STOP_SECONDS = 15.0  # for agents to stop their tasks and say so
NODES_NAMED = 8


class Shutdown:
    """Takes a run from its end to `is_over`, in a bounded time. The first reason for ending is the one that stands."""

    def __init__(self, out: Recorder, attempts: Attempts, fleet: Fleet, provisioner: Provisioner) -> None:
        self._out, self._state = out, out.state
        self._attempts, self._fleet, self._provisioner = attempts, fleet, provisioner
        self._deadline: float | None = None
        self._has_released = False
        self.is_over = False
        self.may_have_left_something = False

    def begin(
        self, kind: EndKind, message: str, unusable_nodes: dict[str, str] | None = None, hurry: bool = False
    ) -> None:
        now = self._out.now
        if self._state.ending is None:
            self._out.record(RunEnded(kind, message, now.wall, unusable_nodes or {}))
        if self._deadline is None:
            self._deadline = now.steady + STOP_SECONDS
            for task in list(self._state.assigned):
                self._attempts.stop(task, StopKind.CANCEL)
        if hurry:
            self._deadline = now.steady

    def dismiss_agents(self) -> None:
        is_late = self._deadline is not None and self._out.now.steady >= self._deadline
        for agent in list(self._state.agents.values()):
            if is_late or not agent.tasks or self._provisioner.is_out_of_reach(agent):
                self._fleet.lose(agent, Departure(Cause.CANCELLED, "the run ended"), is_dead=not agent.tasks)

    def release_site(self) -> None:
        if not self._state.agents and not self._has_released:
            self._has_released = True
            self.is_over = not self._provisioner.shut_down()

    def finish(self, answer: ShutDownDone) -> None:
        for each in (answer, self._provisioner.leftovers()):
            self.may_have_left_something |= not each.is_confirmed
            if each.note:
                self._out.note(each.note)
        self.is_over = True


def end_for_stranded(state: RunState, topology: Topology, queues: list[ReadyQueue]) -> RunMustEnd:
    """The site has refused their jobs, they are bound to a host that is of no use, or their nodes are quarantined."""
    if refusals := {queue.refusal.message: queue.refusal.end for queue in queues if queue.refusal}:
        kind = EndKind.REFUSED if EndKind.REFUSED in refusals.values() else EndKind.STOPPED
        return RunMustEnd(kind, "\n".join(refusals))
    if bound := next((queue for queue in queues if queue.stage.spec.follows_a_host), None):
        return _bound_to_a_host(bound)
    return _no_node_left(state, topology, [queue.stage.spec.name for queue in queues])


def _bound_to_a_host(queue: ReadyQueue) -> RunMustEnd:
    above = next(need.stage for need in queue.stage.spec.needs if need.same_host)
    return RunMustEnd(
        EndKind.STOPPED,
        f"`same_host` binds tasks of {queue.stage.spec.name} to {queue.size.host}, which cannot run them. "
        f"Fix that and run again, or have their tasks of {above} run elsewhere with --redo.",
    )


def _no_node_left(state: RunState, topology: Topology, stages: list[str]) -> RunMustEnd:
    nodes = {node.name: node.why for node in state.node_history.in_state(NodeState.QUARANTINED)}
    for name, gpus in state.node_history.sick_gpus.items():
        nodes.setdefault(name, "; ".join(f"GPU {gpu}: {why}" for gpu, why in gpus.items()))
    reasons = "".join(f"\n  {name}: {why}" for name, why in list(nodes.items())[:NODES_NAMED])
    may_be_remembered = topology.remembers_nodes and not state.plan.is_ad_hoc
    remedy = ", then `outlast nodes --forgive NODE` if it is listed," if may_be_remembered else ""
    message = f"No node is left for {some_of(stages)}. Quarantined:{reasons}\nFix that{remedy} and run again."
    return RunMustEnd(EndKind.REFUSED, message, nodes)
