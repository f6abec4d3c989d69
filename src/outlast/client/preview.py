"""What a plan would do to a run folder. The coordinator makes the same diff, from the changes that are found here."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..base.compact.spans import to_spans
from ..base.errors import OutlastError
from ..core.graph.selection import Choice, choose
from ..core.reconcile.diff import ASKS_ABOVE_SECONDS, Diff, StageDiff, diff
from ..core.reconcile.proposal import Proposal, Trigger
from ..core.reconcile.staleness import Comparison, named_variables
from ..core.state.records import PRUNED, SUCCEEDED
from ..core.state.run import RunState
from ..formats.text.textfile import shown
from ..protocol.facts import REMOVED
from ..protocol.plan import Expansion, Plan, Stage, with_setup
from ..protocol.provenance import Change, ChangedTasks, ChangeKind, Verdict
from ..provenance import variables
from ..recipe.expand.tasks import Lister
from ..rundir.folder import RunFolder
from ..shards.merge.merged_files import altered
from ..shards.surroundings import as_listed
from ..store.freshness import CodeVersion, checks_for
from ..store.replay import read_state
from .freezing import Snapshot


class Tally(NamedTuple):
    """A stage's chosen tasks. These fields are in `plan --json`."""

    done: int
    stale: int  # they have succeeded, and would run again
    left: int | None  # None if its tasks are not known yet


def _undone_by_a_merge(state: RunState) -> list[ChangedTasks]:
    """The tasks that had edited a merge target, where that is about to be merged again."""
    changed = []
    for stage in (stage for stage in state.stages.values() if stage.merge_editors):
        edited = {target: version for target, version in stage.merged_targets.items() if version != REMOVED}
        editors = (state.stages[name] for name in stage.merge_editors if name in state.stages)
        if found := altered(edited):
            tasks = sorted(task for each in editors for task in state.tasks_with_work(each))
            changed.append(ChangedTasks(to_spans(tasks), [Change(ChangeKind.CHANGED, shown(found[0].target))]))
    return changed


class Preview:
    """Reads the run and the user's files once, and changes nothing."""

    def __init__(
        self, folder: RunFolder, plan: Plan, code: Sequence[Snapshot] = (), trigger: Trigger = Trigger.START
    ) -> None:
        """With `Trigger.END`, it looks only for the edits that a live run would find when it ends."""
        self.state = read_state(folder)[0] if os.path.exists(folder.marker) else RunState()
        self._plan, self._trigger = plan, trigger
        unsaved = {
            each.digest: CodeVersion(each.folder, each.files)
            for each in code
            if not os.path.isdir(folder.code(each.digest))
        }
        checks = checks_for(folder, self.state, plan.stages, is_final=trigger is Trigger.END)
        for check in checks:
            check.look(unsaved)
        self.changed = [each for check in checks for each in check.changed()]
        self.changed += _undone_by_a_merge(self.state) if trigger is Trigger.START else []
        self.warnings = [warning for check in checks for warning in check.warnings()]
        self.choices: dict[str, Choice] = {}

    @property
    def may_be_costly(self) -> bool:
        """Otherwise no question is due, whatever is stale, and the stages need not be listed here."""
        now = time.time()
        running = sum(now - each.started for each in self.state.assigned.values() if each.started)
        return sum(self.state.seconds) + running > ASKS_ABOVE_SECONDS and not self._is_plainly_current()

    def _is_plainly_current(self) -> bool:
        """For a sweep that is resumed as it was. Without details or `needs`, no listing makes work stale."""
        state, plan = self.state, self._plan
        has_more = self.changed or state.stale or state.kept or state.details or state.own_revisions or state.assigned
        if has_more or self._trigger is not Trigger.START or plan.stages != state.plan.stages:
            return False
        return all(
            not (spec.needs or spec.table) and Comparison(state, spec, plan).finds_nothing_in(state.stages[spec.name])
            for spec in plan.stages
        )

    def diff(self, answer: Verdict = Verdict.RERUN, expansions: dict[str, Expansion] | None = None) -> Diff:
        """`expansions` are those of the stages that are not late, if the caller has them."""
        plan = self._plan
        if self._trigger is Trigger.EDIT:
            plan = dataclasses.replace(plan, environment=self.state.plan.environment)
        found: dict[str, Expansion] = {}
        if self._trigger is not Trigger.END:
            found = self._list(expansions)
        return diff(
            self.state, Proposal(plan, self._trigger, self.choices, found, self.changed, now=time.time()), answer
        )

    def tally(self, own: StageDiff) -> Tally:
        state, listing, choice = self.state, own.listing, self.choices[own.spec.name]
        stage = state.stages.get(own.spec.name)
        known = stage.members if stage else ()
        tasks = (
            listing.chosen
            if listing
            else [each for each in known if choice.includes(state.ids[each], state.details.get(each))]
        )
        succeeded = [task for task in tasks if task < len(state.ids) and state.has_result(task)]
        stale = len((own.rerun.keys() | own.redone).intersection(succeeded)) if own.rerun or own.redone else 0
        return Tally(len(succeeded) - stale, stale, len(tasks) - len(succeeded) if listing else None)

    def other_values(self) -> list[str]:
        """The variables that count, and that this command has set otherwise than the live run has them."""
        state, site = self.state, self._plan.site
        ours, theirs = self._plan.environment, state.plan.environment
        if ours is None or theirs is None:
            return []
        differing = []
        for spec in self._plan.stages:
            names = self._variables_of(spec).difference(spec.untracked or ())
            for name in sorted(names.intersection(site.pass_env) if site.is_remote else names):
                key = variables.key_of(name)
                differing += [name] if key in ours and ours[key] != theirs.get(key) else []
        return differing

    def _variables_of(self, spec: Stage) -> set[str]:
        state, stage = self.state, self.state.stages.get(spec.name)
        own = {name for product in spec.matrix for name in product}.union(
            spec.env, spec.search.names if spec.search else ()
        )
        names = set(variables.read_by_shell(with_setup(spec.setup, spec.run))) - own
        records = {
            record for task in (state.tasks_with_work(stage) if stage else ()) for record, _ in state.records_of(task)
        }
        return names.union(*(named_variables(state, record) for record in records))

    def _list(self, expansions: dict[str, Expansion] | None) -> dict[str, Expansion]:
        plan, earlier = self._plan, as_listed(self.state)
        lister = Lister(plan.stages, earlier)
        lister.found |= expansions or {}
        found: dict[str, Expansion] = {}
        for spec in plan.stages:
            if spec.is_late:
                if self._has_its_needs(spec, found):
                    with contextlib.suppress(OutlastError):  # which `run` will say, unless its files are there by then
                        found[spec.name] = lister.expand(spec)
            else:
                if spec.name not in lister.found and self._is_cut_as_before(spec):
                    lister.found[spec.name] = earlier[spec.name]
                found[spec.name] = lister.expand(spec)
        self.choices = choose(plan.stages, plan.only, lister.expand)
        return found

    def _has_its_needs(self, spec: Stage, found: dict[str, Expansion]) -> bool:
        """As far as the run has got. The diff leaves the stage out all the same, if any of them is to run again."""
        if spec.shards_from and spec.shards_from not in found:
            return False
        above = (self.state.stages.get(need.stage) for need in spec.needs if need.stage != spec.shards_from)
        return all(
            each and each.members and each.counts[SUCCEEDED] + each.counts[PRUNED] == len(each.members)
            for each in above
        )

    def _is_cut_as_before(self, spec: Stage) -> bool:
        """Then its input, which may be large, need not be read."""
        stage = self.state.stages.get(spec.name)
        if not (stage and stage.shard_sets and (spec.shards or {}).get("input")) or stage.unselected or spec.table:
            return False
        if (stage.spec.shards, stage.spec.matrix, stage.spec.exclude) != (spec.shards, spec.matrix, spec.exclude):
            return False
        sets = Lister([spec], {}, split_inputs=False).expand(spec).shard_sets
        return [each["inputs"] for each in sets] == [each["inputs"] for each in stage.shard_sets]
