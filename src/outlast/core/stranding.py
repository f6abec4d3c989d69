"""How a run ends when tasks are ready, and nothing is left that could run them."""

from __future__ import annotations

from ..base.text import some_of
from ..protocol.causes import EndKind, NodeState
from .decisions import RunMustEnd
from .ready import ReadyQueue
from .state import RunState
from .topology import Topology

NODES_NAMED = 8


def end_for_stranded(state: RunState, topology: Topology, queues: list[ReadyQueue]) -> RunMustEnd:
    """The site has refused their jobs, they are bound to a host that is of no use, or their nodes are set aside."""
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
        f"Mend that and run again, or have their tasks of {above} run elsewhere with --redo.",
    )


def _no_node_left(state: RunState, topology: Topology, stages: list[str]) -> RunMustEnd:
    nodes = {node.name: node.why for node in state.node_stats.in_state(NodeState.SET_ASIDE)}
    for name, gpus in state.node_stats.sick_gpus.items():
        nodes.setdefault(name, "; ".join(f"GPU {gpu}: {why}" for gpu, why in gpus.items()))
    reasons = "".join(f"\n  {name}: {why}" for name, why in list(nodes.items())[:NODES_NAMED])
    may_be_remembered = topology.remembers_nodes and not state.plan.is_errand
    remedy = ", then `outlast nodes --forgive NODE` if it is listed," if may_be_remembered else ""
    message = f"No node is left for {some_of(stages)}. Set aside:{reasons}\nMend that{remedy} and run again."
    return RunMustEnd(EndKind.REFUSED, message, nodes)
