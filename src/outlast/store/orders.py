"""What an attempt of a task is given beyond its stage's spec, whether by a coordinator or by `outlast shell`."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator

from ..backends.gateway import Gateway
from ..base.io.records import Json, changed_at
from ..core.graph.best import leaders
from ..core.graph.dependencies import Dependencies
from ..core.state.measurements import metrics_at_peak, peak_of
from ..core.state.records import SUCCEEDED
from ..core.state.run import RunState
from ..formats.text.rows import quoting_of_output
from ..protocol import messages
from ..protocol.body import Map
from ..protocol.plan import WHOLE, InputSplit
from ..protocol.search import Best
from ..rundir.folder import RunFolder
from .attempt_files import task_dir

MOST_NEEDS_FILES = 1000  # that are kept ready


def setup_for(folder: RunFolder, state: RunState, gateway: Gateway) -> messages.Setup:
    """As far as it is the same for every agent."""
    plan, site = state.plan, state.plan.site
    return messages.Setup(
        protocol=messages.VERSION,
        lease=state.lease,
        run_folder=folder.path,
        run_id=folder.id,
        python=None if site.is_remote else sys.executable,
        node="",
        rank=0,
        cpus=site.cpus,
        wants_gpus=plan.may_want_gpus,
        scheduler=site.backend if site.is_batch else "",
        idle=site.idle,
        beat=site.beat,
        health=site.health,
        health_folder=site.folder,
        health_deadline=site.health_timeout,
        drill=plan.drill,
        remote=site.is_remote,
        in_allocation=bool(site.allocation),
        signals_all=gateway.signals_all,
        binds_cpus=gateway.binds_cpus,
        script_setup=site.setup,
        outage=site.outage,
        gpu_checks=site.gpu_checks,
        kill_wait=gateway.kill_wait,
    )


class TaskOrders:
    """It reads the state, and changes none."""

    def __init__(self, folder: RunFolder, state: RunState, dependencies: Dependencies) -> None:
        self._folder, self._state, self._dependencies = folder, state, dependencies
        self._needs: dict[tuple[str, int, tuple[int, ...], bool], messages.StoreFile] = {}

    def forget_needs(self) -> None:
        self._needs.clear()

    def extras(self, task: int, split: InputSplit | None) -> messages.TaskExtras:
        details, stage = self._state.details_of(task), self._state.stage_of[task]
        retry_state = self._state.retry_states.get(task)
        return messages.TaskExtras(
            params=details.get("params", {}) | details.get("sampled", {}),
            literal=details.get("literal", False),
            run=details.get("run"),
            wrap=details.get("wrap", []),
            wrap_values=details.get("wrap_values", {}),
            keep=details.get("keep", {}),
            module=details.get("module"),
            shard=details.get("shard"),
            split=split,
            keeps_rows=bool((stage.spec.shards or {}).get("keeps_rows")),
            output=details.get("output"),
            output_required=details.get("output_required", False),
            task_dir=task_dir(self._folder, self._state, task),
            suspects=sorted({row for each in retry_state.failures for row in each.suspects}) if retry_state else [],
            has_progress=self._state.has_progress(task),
            keeps_progress=task in self._state.kept,
            job_since=retry_state.job_since if retry_state else 0,
            resubmitted_by=retry_state.resubmitted_by if retry_state else 0,
            array_submission=self._state.array_submission(task),
        )

    def output_above(self, task: int) -> InputSplit:
        state, above = self._state, self._shard_above(task)
        path = self._folder.output(state.details[above]["output"])
        written_at = state.outputs_seen[above] if above in state.outputs_seen else changed_at(path)
        part = [path, written_at, state.output_bytes.get(above, 0), False]
        split = InputSplit(
            format=WHOLE, suffix=os.path.splitext(path)[1], delimiter=self._delimiter(above), parts=[part]
        )
        if split["delimiter"]:
            split["reading"] = self._quoting(above)
        return split

    def _shard_above(self, task: int) -> int:
        state, name = self._state, self._state.stage_of[task].spec.shards_from
        return next(each for each in self._dependencies.sources(task) if state.stage_of[each].spec.name == name)

    def _delimiter(self, task: int) -> str:
        """Of its output, if that is a sheet that a `map` has written."""
        suffix = os.path.splitext(self._state.details[task]["output"])[1]
        return (
            {".csv": ",", ".tsv": "\t"}.get(suffix, "") if isinstance(self._state.stage_of[task].spec.body, Map) else ""
        )

    def _quoting(self, task: int) -> str:
        """Of its output, which follows that of its input."""
        split, delimiter = self._state.details[task].get("piece"), self._delimiter(task)
        if not delimiter:
            return ""
        return quoting_of_output(
            split.get("reading", "") if split else self._quoting(self._shard_above(task)), delimiter
        )

    def needs_file(self, task: int) -> messages.StoreFile | None:
        state, spec = self._state, self._state.stage_of[task].spec
        if not (spec.needs or "after" in state.details_of(task)):
            return None
        sources = tuple(each for each in self._dependencies.sources(task) if state.status[each] == SUCCEEDED)
        stages = [state.stages[need.stage] for need in spec.needs if not need.same]
        is_dropped = task in state.stage_of[task].dropped
        key = spec.name, sum(stage.counts[SUCCEEDED] for stage in stages), sources, is_dropped
        if key not in self._needs:
            needed = self._needed(task, is_dropped)
            content = "".join(json.dumps(self._describe(*each)) + "\n" for each in needed.items())
            origins = list(map(self._origin, needed)) if state.plan.site.is_remote else []
            if len(self._needs) > MOST_NEEDS_FILES:
                self._needs.clear()
            name = f"needs-{hashlib.sha256(f'{content}{origins}'.encode()).hexdigest()[:16]}.jsonl"
            self._needs[key] = messages.StoreFile(name, content, origins=origins)
        return self._needs[key]

    def _needed(self, task: int, is_dropped: bool) -> dict[int, Best | None]:
        """Each with the `best` that chose it. What has left the recipe may still finish, but is needed by no other."""
        state, needed = self._state, dict[int, Best | None]()

        def successes(tasks: Iterable[int]) -> Iterator[int]:
            counted = (each for each in tasks if is_dropped or each not in state.stage_of[each].dropped)
            return (each for each in counted if state.status[each] == SUCCEEDED)

        for need in sorted(state.stage_of[task].spec.needs, key=lambda need: bool(need.same)):
            own = successes(self._dependencies.sources_by(task, need))
            needed |= dict.fromkeys(leaders(state, own, need.best) if need.best else own, need.best)
        return needed | dict.fromkeys(successes(state.details_of(task).get("after", ())))

    def _origin(self, task: int) -> messages.Origin:
        hello = self._state.finisher(task).hello
        return messages.Origin(self._state.attempts[task], hello is None or hello.shared)

    def _describe(self, task: int, best: Best | None) -> Json:
        """A line of $OUTLAST_NEEDS."""
        state = self._state
        described: Json = {"id": state.ids[task], "params": state.params(task), "node": state.finisher(task).node}
        found = state.findings_of(task)
        described |= {"dir": task_dir(self._folder, state, task), "metrics": found.metrics}
        if best and best.peak:
            described["metrics"] = metrics_at_peak(found, best.goal) | {best.goal.metric: peak_of(found, best.goal)}
        if output := state.details_of(task).get("output"):
            described["output"] = self._folder.output(output)
        return described
