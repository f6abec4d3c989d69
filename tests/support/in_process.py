"""A sharded stage without its processes: the real split, extraction, `map` and merge, a thousand times quicker."""

import io
import os
import pickle
import shutil
import tempfile
from pathlib import Path

from outlast.agent.staging.splits import extract
from outlast.formats import kinds
from outlast.protocol.body import Map, Script
from outlast.protocol.plan import Stage
from outlast.shards.merge.joining import Join, Output
from outlast.shards.split.finding import Input
from outlast.shards.split.ranges import split
from outlast.worker.map import returned_rows
from outlast.worker.map.bisection import Control, Sifter
from outlast.worker.map.encoding import OutvotedError
from outlast.worker.map.failures import failure_of
from outlast.worker.map.function_host import Returned
from outlast.worker.map.json_rows import decode
from outlast.worker.map.pipeline import Pipeline
from outlast.worker.map.saved_rows import SavedRows, Stretch
from outlast.worker.map.shard_input import ShardInput
from outlast.worker.map.shard_output import ShardOutput, encoding_for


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


def _map(function, piece, source, target, batch, outvoted=()):
    """Returns the rows that fail."""
    rows = ShardInput(piece, source)
    encoding = encoding_for(target, piece, rows, list(outvoted))
    saved, output = SavedRows(os.path.dirname(target), 1, "", encoding), ShardOutput(target, encoding)
    saved.on_save = output.write_early

    def keep(given, mapped):
        stretch = Stretch(given.start, given.start + len(given.rows), parts=[mapped.part.data])
        saved.add(stretch, 3 << 20)  # so that some are saved and written early, and some not

    sifter = Sifter(Pipeline(LocalFunction(function), encoding, lambda: None), Control(), 1000, keep)
    try:
        sifter.sift(rows.read(), batch, saved.has, set())
    except OutvotedError as error:
        saved.discard()
        output.discard()
        return _map(function, piece, source, target, batch, [*outvoted, error])
    saved.wait()
    output.finish(saved)
    return sifter.suspects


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
