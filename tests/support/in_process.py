"""A sharded stage without its processes: the real split, extraction, `map` and merge, a thousand times quicker."""

import io
import os
import pickle
import shutil
import tempfile
import time
from pathlib import Path
from unittest.mock import Mock

from outlast.agent.staging.splits import extract
from outlast.base.errors import OutlastError
from outlast.formats import kinds
from outlast.protocol.body import Map, Script
from outlast.protocol.plan import Stage
from outlast.protocol.worker import MapOrder
from outlast.shards.merge.joining import Join, Output
from outlast.shards.split.finding import Input
from outlast.shards.split.ranges import split
from outlast.worker.map import returned_rows
from outlast.worker.map.bad_rows import Control
from outlast.worker.map.bisection import Sifter
from outlast.worker.map.encoding import OutvotedError
from outlast.worker.map.failures import failure_of
from outlast.worker.map.host.exchange import Returned
from outlast.worker.map.json_rows import decode
from outlast.worker.map.pipeline import Pipeline
from outlast.worker.map.shard import Opened, Shard
from outlast.worker.map.shard_input import ShardInput
from outlast.worker.map.shard_output import encoding_for


class LocalFunction:
    """In place of the function's own process. Rows are copied on both ways, as they are there."""

    def __init__(self, function):
        self._function = function

    def send(self, rows):
        try:
            returned_rows.dump(list(self._function(decode(pickle.loads(rows)))), file := io.BytesIO())
            self._answer = Returned(file.getvalue(), b"", 0)
        except Exception as error:
            self._answer = failure_of(error)

    def queue(self, rows):
        return False

    def receive(self):
        return self._answer

    def stop(self):
        pass


def shard_of(opened, target, body, control, attempt=1, suspects=()):
    """Without an agent to report to."""
    env = {"OUTLAST_OUTPUT": target, "OUTLAST_TASK_DIR": os.path.dirname(target), "OUTLAST_METRICS": os.devnull}
    env |= {"OUTLAST_ATTEMPT": str(attempt), "OUTLAST_TASK": "t"}
    order = MapOrder("", "", env, body, {}, "", None, "", False, False, list(suspects))
    return Shard(order, Mock(), opened, "", control, time.monotonic)


def _map(function, piece, source, target, batch, outvoted=()):
    """Returns the rows that fail."""
    rows = ShardInput(piece, source)
    encoding = encoding_for(target, piece, rows, list(outvoted))
    shard = shard_of(Opened(piece, rows, encoding), target, Map("", batch, 1000), Control())
    shard.saved.add = lambda stretch, _, add=shard.saved.add: add(stretch, 3 << 20)  # so that some are written early
    try:
        with shard.mapping():
            Sifter(Pipeline(LocalFunction(function), shard), shard).sift()
    except OutvotedError as error:
        return _map(function, piece, source, target, batch, [*outvoted, error])
    bad, shard.bad_rows.suspects = shard.bad_rows.suspects, []
    if (reply := shard.finish()).code:
        raise OutlastError(reply.why)
    return bad


def through(sources, target, function=None, count=1, batch=4, rejects=None):
    """Without a function, each shard is copied. Rows that fail are added to `rejects`; without that, none may."""
    paths = [str(each) for each in (sources if isinstance(sources, list) else [sources])]
    pieces, outputs = split(Input(paths), {"count": count}, 1000).splits, {}
    with tempfile.TemporaryDirectory() as folder:
        for place, piece in enumerate(pieces):
            source, output = f"{folder}/in{place}{piece['suffix']}", f"{folder}/{place}{kinds.suffix_of(str(target))}"
            extract(piece, source)
            if function is None:
                shutil.copyfile(source, output)
            elif bad := _map(function, piece, source, output, batch):
                assert rejects is not None, bad[0].failure
                rejects += bad
            outputs[place] = Output(output, piece)
        spec = Stage("t", body=Map("", batch, 0) if function else Script())
        Join(spec, outputs, str(target), False, lambda: None).write(str(target))
    return Path(target)
