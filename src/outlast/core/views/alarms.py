"""What a user may want to be told of, other than the end: a first failure, and that a person is needed."""

from __future__ import annotations

from ...base.text import shorten
from ...protocol.causes import EndKind
from ..decisions import Recorder
from ..execution.fleet import Fleet
from ..faults.evidence import describe
from ..scheduling.placement import Placement
from ..scheduling.ready import ReadyQueues

PROOF_PATIENCE = 300.0  # for proof that a silent agent is dead, which often comes by itself


class Alarms:
    """It only reads. Waiting in a queue, an outage that may pass, and the user's own hold need nobody."""

    def __init__(self, out: Recorder, queues: ReadyQueues, placement: Placement, fleet: Fleet) -> None:
        self._out, self._state = out, out.state
        self._queues, self._placement, self._fleet = queues, placement, fleet

    def first_failure(self) -> str | None:
        """One that is final, and fails the run."""
        state = self._state
        for failure in (failure for group in state.groups.values() for failure in group.values()):
            task = failure.task
            is_counted = failure.at >= state.began and state.membership[task] and not state.may_fail(task)
            if is_counted and (state.ending or task not in state.provisional_failures):
                return f"{shorten(state.ids[task], 100)} failed on {failure.node}: {describe(failure)}"
        return None

    def obstacles(self) -> dict[str, str]:
        """What needs a person, each under a name that stays the same for as long as it lasts."""
        state, now, found = self._state, self._out.now, {}
        for name, stage in state.stages.items():
            if why := stage.halted or (stage.error and stage.error.why):
                found[f"stage {name}"] = why
        if ending := state.ending:
            is_stuck = ending.kind in (EndKind.REFUSED, EndKind.STOPPED) and ending.message
            return found | ({"site": ending.message} if is_stuck else {})
        for queue in self._queues.active():
            refusal, name = queue.refusal, queue.stage.spec.name
            if refusal and (refusal.is_final or now.steady - refusal.since > state.plan.site.outage):
                found["site"] = refusal.message
            elif self._placement.is_stranded(queue):
                found["site"] = f"No node is left for {name}. `outlast nodes` says why."
        silent = (agent.gone.at for agent in state.unconfirmed.values() if agent.gone)
        if now.wall - min(silent, default=now.wall) > PROOF_PATIENCE:
            for what in self._fleet.awaited_proofs():
                found["proof"] = f"It waits for {what}."
        return found
