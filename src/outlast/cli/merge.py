from __future__ import annotations

import click

from ..base.errors import OutlastError, did_you_mean
from ..base.text import plural, some_of
from ..core.state.records import StageState
from ..core.state.run import RunState
from ..formats.kinds import target_complaint
from ..formats.text.textfile import shown
from ..report.progress import say
from ..rundir.folder import RunFolder
from ..shards.merge.merged_files import altered
from ..shards.merge.stage import Merged, finished_shards, merge_stage
from ..shards.merge.targets import overwrites
from ..store.replay import replay
from .shared import dir_option, json_option, open_run, print_json, print_lines


@click.command()
@click.argument("stage", required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    help="Where to write. Default: the stage's `merge`; with --partial, the run folder.",
)
@click.option("--partial", is_flag=True, help="Join the shards that are done, and list those that are not.")
@dir_option
@json_option
def merge(stage: str | None, output: str | None, partial: bool, folder: str | None, as_json: bool) -> int:
    """Join the outputs of shards, in order. Exits 1 if any is missing.

    \b
    Examples:
      outlast merge
      outlast merge score --partial --output so-far.jsonl
    """
    if complaint := target_complaint(output or ""):
        raise OutlastError(f"--output {complaint}")
    run = open_run(folder)
    run_state = replay(run)
    sharded = {name: each for name, each in run_state.stages.items() if each.shard_sets}
    if not sharded:
        raise OutlastError(
            f"{run.shown} has no shards to merge. A stage gets them from its `shards` key, once its needs are met."
        )
    if stage and stage not in sharded:
        raise OutlastError(f'There is no sharded stage "{stage}". {did_you_mean(stage, sharded)}')
    chosen = [sharded[stage]] if stage else [each for each in sharded.values() if output or each.has_a_merge]
    if (output and len(chosen) > 1) or not (output or (chosen and chosen[0].has_a_merge)):
        raise OutlastError(
            f"Say what to merge and where, as in `outlast merge {stage or next(iter(sharded))} --output FILE`."
        )
    try:
        merged = [result for each in chosen for result in _merge(run, run_state, each, partial, output)]
    except OutlastError as error:
        say(str(error))
        return 1
    for result in merged:
        if result.note:
            say(result.note)
        if result.missing:
            say(
                f"{result.name}: left out {plural(len(result.missing), 'shard')}: "
                f"{some_of(list(map(str, result.missing)), 1000)}."
            )
    if as_json:
        print_json({"merged": [result.to_json() for result in merged]})
    else:
        print_lines(f"{each.name}: merged {plural(each.shards, 'shard')} into {shown(each.target)}" for each in merged)
    return 0


def _merge(run: RunFolder, state: RunState, stage: StageState, partial: bool, output: str | None) -> list[Merged]:
    name, shards = stage.spec.name, finished_shards(state, stage)
    if not output and stage.merged and all(stage.merged_targets.values()) and not altered(stage.merged_targets):
        return [Merged(each["name"], each["merge"] or "", each["count"], []) for each in stage.shard_sets]
    others = [each["merge"] for other in state.stages.values() if other is not stage for each in other.shard_sets]
    if output and overwrites(output, list(filter(None, others))):
        raise OutlastError(f"--output: another stage merges into {output}. Name another path.")

    def check_current() -> None:
        """A live run may have replaced shards meanwhile, and may even have merged those already."""
        now = replay(run)
        later = {each.id: each for each in finished_shards(now, now.stages[name])} if name in now.stages else {}
        if any(later.get(each.id) != each for each in shards):
            raise OutlastError(f"{name}: its shards have changed during this merge, so nothing was written. Try again.")

    return merge_stage(run, stage, shards, lambda: None, check_current, partial, output)
