"""A `map`'s output file. It is written as rows are saved, so that little is left to do after the last batch."""

from __future__ import annotations

import contextlib
import os
import shutil

from ...base.errors import OutlastError
from ...formats import kinds
from ...formats.text.rows import quoting_of_output
from ...protocol.plan import InputSplit
from .encoding import Encoding, OutvotedError, SheetEncoding, TextEncoding, Writer
from .saved_rows import SavedRows, Stretch
from .shard_input import ShardInput


def encoding_for(path: str, split: InputSplit, source: ShardInput, outvoted: list[OutvotedError]) -> Encoding:
    """The format goes by the output's name. Without an ending, it is a dataset if the input has columns."""
    kind = kinds.DATASET if source.columnar_kind and not kinds.suffix_of(path) else kinds.kind_named(path)
    if kind in kinds.COLUMNAR:
        from .arrow.encoding import TableEncoding

        return TableEncoding(kind, source.schema, outvoted)
    if kind in kinds.SHEETS:
        delimiter = "\t" if kind == "tsv" else ","
        return SheetEncoding(delimiter, quoting_of_output(split.get("reading", ""), delimiter))
    return TextEncoding(is_json=kind == "jsonl")


class ShardOutput:
    """What is written early only saves time. After any trouble, or if the columns change, it is written anew."""

    def __init__(self, path: str, encoding: Encoding) -> None:
        self._path, self._encoding = path, encoding
        self._writer: Writer | None = None
        self._columns: object = None  # that the writer was opened with
        self._position = 0  # it has been given the shard's rows before this one

    def write_early(self, stretch: Stretch) -> None:
        """If it is next in order."""
        columns = self._encoding.columns
        if stretch.start != self._position or (self._writer and columns is not self._columns):
            return
        try:
            self._writer = self._writer or self._open(columns)
            for part in stretch.parts:
                self._writer.add(part)
            self._position = stretch.stop
        except (OSError, OutlastError):
            self.discard()

    def finish(self, saved: SavedRows) -> None:
        """It may be called again after an error."""
        if self._writer and self._encoding.columns is not self._columns:
            self.discard()
        try:
            self._writer = self._writer or self._open(self._encoding.columns)
            for part in saved.parts(self._position):
                self._writer.add(part)
            self._writer.close()
            self._writer = None
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        writer, self._writer, self._position = self._writer, None, 0
        with contextlib.suppress(OSError, OutlastError):
            if writer:
                writer.close()
        with contextlib.suppress(OSError):
            (shutil.rmtree if os.path.isdir(self._path) else os.unlink)(self._path)

    def _open(self, columns: object) -> Writer:
        self._columns = columns
        return self._encoding.open(self._path, columns)
