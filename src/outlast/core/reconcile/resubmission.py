"""Which elements of a batch script's arrays get a new array id.

A script may skip work whose file it finds under that id. So work that is replaced gets a new one, as it would from
another call of sbatch. Work that stays keeps its id, and with it any checkpoints.
"""

from __future__ import annotations

from ...protocol.provenance import Verdict
from ..state.run import RunState
from .diff import StageDiff


def resubmitted(state: RunState, own: StageDiff) -> list[str]:
    """The names of the arrays in which no work stays, and the ids of the replaced elements of the others."""
    replaced = {*own.redone, *own.rerun, *own.recalled}
    if not (replaced and own.spec.body.is_an_array):
        return []
    stale_results = filter(state.has_result, own.verdicts[Verdict.MARK])
    staying = set(state.tasks_with_work(state.stages[own.spec.name])).difference(replaced, stale_results)
    in_use = {state.array_name(task) for task in staying if state.membership[task]}
    names = {task: state.array_name(task) for task in sorted(replaced)}
    return list(dict.fromkeys(state.ids[task] if name in in_use else name for task, name in names.items()))
