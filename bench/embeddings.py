"""A `map` that adds a large float32 column, beside a loop written by hand. A sleep stands in for the GPU."""

import json

import pyarrow
import pyarrow.parquet as parquet

from bench.shards import peaks
from bench.timing import in_turns, timed

ROWS, BATCH, WIDTH = 80_000, 256, 768

MODEL = f"""
    import time
    import numpy

    NOISE = numpy.random.default_rng(0).standard_normal(({BATCH}, {WIDTH}), dtype="float32")

    def model(rows):
        time.sleep(0.025)
        return NOISE[: len(rows)] + numpy.float32(rows[0]["id"] / {ROWS})

    def embed(rows):
        return [row | {{"embedding": vector}} for row, vector in zip(rows, model(rows))]
"""
BY_HAND = f"""
    import sys
    import numpy, pyarrow, pyarrow.parquet as parquet
    from embed import model

    source = parquet.ParquetFile("texts.parquet")
    schema = source.schema_arrow.append(pyarrow.field("embedding", pyarrow.list_(pyarrow.float32())))
    with parquet.ParquetWriter("by-hand.parquet", schema, use_dictionary="tuned" not in sys.argv) as writer:
        for batch in source.iter_batches({BATCH}):
            vectors = model(batch.to_pylist()).ravel()
            column = pyarrow.ListArray.from_arrays(numpy.arange(0, len(vectors) + 1, {WIDTH}, dtype="int32"), vectors)
            writer.write_batch(batch.append_column("embedding", column))
"""


def embeddings(project):
    texts = pyarrow.table({"id": range(ROWS), "text": [f"row {number} " * 10 for number in range(ROWS)]})
    parquet.write_table(texts, project.path / "texts.parquet")
    project.write("embed.py", MODEL)
    project.write("by_hand.py", BY_HAND)
    shards = {"input": "texts.parquet", "rows": 40 * BATCH, "merge": "out.parquet"}
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "map": {"call": "embed:embed", "batch": BATCH}}}}))
    print(f"  {ROWS:,} rows, each given {WIDTH} float32 values, to Parquet, on one worker")
    scripts = {
        "a plain pyarrow loop": "python by_hand.py",
        "the same without dictionaries": "python by_hand.py tuned",
        "outlast": "outlast run r.yaml -j 1",
    }
    in_turns(project, scripts, 3, "rm -rf .outlast; sync")
    assert parquet.read_table(project.path / "out.parquet").equals(parquet.read_table(project.path / "by-hand.parquet"))
    timed(project, "rm -rf .outlast")
    together, largest = peaks(project, 1)
    print(f"  memory: {together:.0f} MB together, {largest:.0f} MB the largest", flush=True)
