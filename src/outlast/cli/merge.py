from __future__ import annotations

import click

from ..base.errors import OutlastError, did_you_mean
from ..base.text import plural, some_of
from ..formats.textfile import shown
from ..report.progress import say
from ..shards.merge import finished_shards, merge_stage
from ..store.replay import replay
from .shared import dir_option, json_option, open_run, print_json, print_lines


@click.command()
@click.argument("stage", required=False)
@click.option("-o", "--output", type=click.Path(), help="Where to write. Default: the stage's `merge`.")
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
    run = open_run(folder)
    run_state = replay(run)
    sharded = {name: each for name, each in run_state.stages.items() if each.shard_sets}
    if not sharded:
        raise OutlastError(
            f"{run.shown} has no shards to merge. A stage gets them from its `shards` key, once its needs are met."
        )
    if stage and stage not in sharded:
        raise OutlastError(f'There is no sharded stage "{stage}". {did_you_mean(stage, sharded)}')
    chosen = [sharded[stage]] if stage else [each for each in sharded.values() if output or each.merges]
    if (output and len(chosen) > 1) or not (output or (chosen and chosen[0].merges)):
        raise OutlastError(
            f"Say what to merge and where, as in `outlast merge {stage or next(iter(sharded))} --output FILE`."
        )
    try:
        merged = [
            result
            for each in chosen
            for result in merge_stage(run, each, finished_shards(run_state, each), partial, output)
        ]
    except OutlastError as error:
        say(str(error))
        return 1
    for result in merged:
        if result.missing:
            say(
                f"{result.name}: left out {plural(len(result.missing), 'shard')}: "
                f"{some_of(list(map(str, result.missing)), 1000)}."
            )
    if as_json:
        print_json({"merged": [result._asdict() for result in merged]})
    else:
        print_lines(f"{each.name}: merged {plural(each.shards, 'shard')} into {shown(each.target)}" for each in merged)
    return 0
