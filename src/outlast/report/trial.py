"""The rows that a trial has made."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

from ..agent.staging.extract import FAULTS
from ..base.text import printable, shorten
from ..formats.text.textfile import shown
from ..protocol.plan import WHOLE, InputSplit
from ..rundir.folder import RunFolder
from ..shards.merge.stage import finished_shards
from ..store.replay import replay
from ..worker.map.json_rows import decode, to_json
from ..worker.map.shard_input import ShardInput, for_the_function

MOST_ROWS, LONGEST_ROW = 100, 4000


def trial_lines(folder: RunFolder) -> Iterator[str]:
    """A row on each line, under its stage's name and the folder that has all of them."""
    state = replay(folder)
    for name, stage in state.stages.items():
        shards = finished_shards(state, stage) if stage.shard_sets else []
        for place, shard_set in enumerate(stage.shard_sets):
            paths = [folder.output(each.details["output"]) for each in shards if each.details["set"] == place]
            if paths := list(filter(os.path.exists, paths)):
                yield f"The rows of {shard_set['name'] or name}, from {shown(folder.output(shard_set['outputs']))}:"
                yield from itertools.islice((line for path in paths for line in _rows_in(path)), MOST_ROWS)


def _rows_in(path: str) -> Iterator[str]:
    try:
        for row in ShardInput(InputSplit(format=WHOLE, suffix="", delimiter="", parts=[]), path).read():
            (value,) = decode(for_the_function([row]))
            yield printable(shorten(value if isinstance(value, str) else to_json(value, is_lenient=True), LONGEST_ROW))
    except (*FAULTS, ValueError):
        yield f"({shown(path)} cannot be shown as rows)"
