"""Copies a task's shard to the node, then becomes the task. Run as `extract TARGET COMMAND...`.

The piece to copy is described in TARGET.json, since one made of many files can outgrow a command line.
With no COMMAND it only names the piece's first malformed record, if there is one.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import TYPE_CHECKING

from ..base.records import write_all
from ..formats import rows

if TYPE_CHECKING:  # this starts once for every shard
    from ..protocol.plan import Piece

CHUNK = 1 << 20
BATCH_ROWS = 8192


class InputChangedError(Exception):
    """An input file ends before the piece that was cut from it."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} is shorter than when it was split")


def extract(piece: Piece, target: str) -> None:
    if piece["format"] == "parquet":
        _extract_parquet(piece, target)
        return
    with open(target, "w+b") as out:
        for path, start, stop, read_as in piece["parts"]:
            if read_as:
                with rows.open_data(path) as source:
                    source.seek(start)
                    for _, record, cells in rows.records(source, read_as, piece["delimiter"]):
                        if cells is not None:  # else the row is blank
                            out.write(record)
                        start += len(record)
                        if start >= stop:
                            break
                out.flush()
            copy_range(path, start, stop, out.fileno())
            end_line(out.fileno())


def end_line(fd: int) -> None:
    size = os.lseek(fd, 0, os.SEEK_CUR)
    if size and os.pread(fd, 1, size - 1) != b"\n":
        write_all(fd, b"\n")


def copy_range(path: str, start: int, stop: int, fd: int) -> None:
    with rows.open_data(path) as source:
        try:
            while start < stop and not path.lower().endswith(".gz"):
                if not (count := os.copy_file_range(source.fileno(), fd, stop - start, start)):
                    break
                start += count
        except (OSError, AttributeError):
            pass  # not every pair of filesystems can; a real error comes again below
        if start < stop:
            source.seek(start)
        while start < stop:
            if not (data := source.read(min(CHUNK, stop - start))):
                raise InputChangedError(path)
            write_all(fd, data)
            start += len(data)


def _extract_parquet(piece: Piece, target: str) -> None:
    import pyarrow.parquet as parquet

    with parquet.ParquetWriter(target, parquet.read_schema(piece["schema_from"])) as writer:
        for path, start, stop, _ in piece["parts"]:
            source, first = parquet.ParquetFile(path), 0
            for group in range(source.num_row_groups):
                last, position = first + source.metadata.row_group(group).num_rows, first
                if first < stop and last > start:
                    for batch in source.iter_batches(BATCH_ROWS, [group]):
                        low, high = max(start - position, 0), min(stop - position, len(batch))
                        if low < high:
                            writer.write_batch(batch.slice(low, high - low))
                        position += len(batch)
                first = last
            if first < stop:
                raise InputChangedError(path)


def find_malformed(piece: Piece) -> str | None:
    for path, start, stop, _ in piece["parts"]:
        with open(path, "rb") as source:
            position = source.seek(start)
            try:
                for line, record, cells in rows.records(source, "jsonl"):
                    if cells is not None:
                        rows.check_json(line, record)
                    if (position := position + len(record)) >= stop:
                        break
            except rows.MalformedError as error:
                source.seek(0)
                before = sum(source.read(min(CHUNK, start - at)).count(b"\n") for at in range(0, start, CHUNK))
                return f"{path}:{before + error.line}: {error}"
    return None


def main() -> None:
    target, *command = sys.argv[1:]
    try:
        with open(target + ".json") as file:
            piece = json.load(file)
        if not command:
            print(find_malformed(piece) or "")
            return
        draft = f"{target}.{os.getpid()}"  # with `launch: per_gpu` several processes do this at once
        extract(piece, draft)
        os.replace(draft, target)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except (OSError, EOFError, ImportError, InputChangedError, rows.MalformedError) as error:
        sys.exit(f"outlast: could not start the task on its shard: {error}")
