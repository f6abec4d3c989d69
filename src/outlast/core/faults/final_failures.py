"""When a task that was given up may be reported as failed, to a Python program or by `notify`."""

from __future__ import annotations

from ...protocol.facts import AttemptFailed, FailuresFinal
from ..decisions import Recorder
from ..scheduling.topology import Topology

SETTLING_SECONDS = 2.0  # in which more failures may come, and point to the node or to an outage


def confirm_failures(out: Recorder, topology: Topology) -> None:
    state, nodes = out.state, out.state.node_history
    # A program's tasks have nothing in common, so on one node there is nothing to compare a failure with.
    is_alone = state.plan.held_open and len(topology.node_names) == 1

    def is_final(failure: AttemptFailed) -> bool:
        if out.now.wall - failure.at < SETTLING_SECONDS and not is_alone:
            return False
        is_any_node_paused = any(nodes.node(name).state.is_paused for name in nodes.failures.get(failure.task, ()))
        return not (is_any_node_paused or state.stage_of[failure.task].history.outage)

    if final := [task for task, failure in state.provisional_failures.items() if is_final(failure)]:
        out.record(FailuresFinal(final))
