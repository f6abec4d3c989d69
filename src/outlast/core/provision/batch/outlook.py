"""The work that is not ready yet, for which jobs are sized and kept."""

from __future__ import annotations

from collections import Counter

from ...scheduling.ready import ReadyQueues
from ...state.records import WAITING, StageState
from ...state.run import RunState
from .cluster import ClusterTopology
from .packing import READY, Demand

UNKNOWN_COUNT = 1 << 20  # of tasks, in a stage that is still to be listed or added to


def work_for_later(state: RunState, queues: ReadyQueues, cluster: ClusterTopology) -> dict[str, list[Demand]]:
    """By pool: the tasks that are not ready yet. No node is kept for those while they may wait for held ones."""
    if queues.held_count or any(not hold.only for hold in state.holds[-1:]):
        return {}
    ready: Counter[StageState] = Counter()
    for queue in queues.active():
        ready[queue.stage] += len(queue)
    pools: dict[str, list[Demand]] = {}
    waves: dict[str, int] = {}  # a stage comes one after the last of those that it needs
    for name, stage in state.stages.items():
        waves[name] = max((waves.get(need.stage, READY) for need in stage.spec.needs), default=READY) + 1
        is_unknown = not stage.listed or state.is_open_ended
        count = UNKNOWN_COUNT if is_unknown else stage.counts[WAITING] - ready[stage]
        if count > 0 and stage.wanted and not (stage.cut_off or stage.halted or stage.error):
            demand = Demand(stage.size_for(None), min(count, stage.spec.max_parallel or count), waves[name])
            pools.setdefault(cluster.pool(stage.spec, demand.size), []).append(demand)
    return pools
