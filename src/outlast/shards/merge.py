"""Joins the published outputs of shards, in order. The result appears whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import gzip
import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from typing import NamedTuple

from ..agent.extract import copy_range, end_line
from ..base.errors import OutlastError
from ..base.records import bytes_in, write_all
from ..base.taskid import as_flags
from ..base.text import plural, some_of
from ..core.entities import SUCCEEDED, StageState
from ..core.state import RunState
from ..formats import rows
from ..formats.textfile import shown
from ..protocol.folder import RunFolder
from ..protocol.plan import ShardSet
from .sets import files_read_by, overwrites, stamp
from .split import kind_of, parquet_module, suffix_of

_LONGEST_HEADER = 65536
_TEXT_SUFFIXES = (".txt", ".text", ".log", ".md")


class Merged(NamedTuple):
    """One file or folder that was joined. These fields are in `merge --json`."""

    name: str
    target: str
    shards: int
    missing: list[int]


def merge_stage(
    folder: RunFolder,
    state: RunState,
    stage: StageState,
    partial: bool = False,
    output: str | None = None,
    abandoned: threading.Event | None = None,
) -> list[Merged]:
    if output and len(stage.shard_sets) > 1:
        raise OutlastError(
            f"{stage.spec.name} has several sets of shards, and --output names one file. Use `merge` in the recipe."
        )
    done: list[dict[int, str]] = [{} for _ in stage.shard_sets]
    for task in stage.members:
        details = state.details[task]
        if state.status[task] == SUCCEEDED and os.path.exists(path := folder.output(details["output"])):
            if (size := bytes_in(path)) >= state.output_bytes.get(task, 0):
                done[details["set"]][details["shard"][0]] = path
            elif not partial:
                raise OutlastError(
                    f"{shown(path)} has {size:,} bytes, but its task wrote {state.output_bytes[task]:,}; a power loss "
                    f"can do this. Run again with {as_flags('--redo', state.ids[task])}."
                )
    plans = [_check(stage, each, paths, partial, output) for each, paths in zip(stage.shard_sets, done, strict=True)]
    for plan, paths in zip(plans, done, strict=True):
        try:
            _join([paths[shard] for shard in sorted(paths)], plan.target, abandoned or threading.Event())
        except OSError as error:
            raise OutlastError(
                f"{plan.name}: {shown(plan.target)} could not be written ({error}). Mend that and run again."
            ) from None
    return plans


def _check(stage: StageState, shard_set: ShardSet, paths: dict[int, str], partial: bool, output: str | None) -> Merged:
    name, target = shard_set["name"], output or shard_set["merge"]
    if not target:
        raise OutlastError(f"{name} has no `merge` in its `shards`. Name the file with --output.")
    missing = [shard for shard in range(shard_set["count"]) if shard not in paths]
    if missing and not (partial and paths):
        raise OutlastError(
            f"{name}: {plural(len(missing), 'shard')} of {shard_set['count']} "
            f"{'has' if len(missing) == 1 else 'have'} no output: {some_of(list(map(str, missing)), 20)}. "
            "Finish them with `outlast retry`, or --redo if an output was deleted; `outlast merge --partial` joins "
            "the rest."
        )
    if victim := overwrites(
        target, [*(each[0] for each in shard_set["inputs"]), *paths.values(), *files_read_by(stage.spec)]
    ):
        raise OutlastError(f"{name}: merging into {shown(target)} would write over {shown(victim)}. Name another path.")
    for each in shard_set["inputs"]:
        if os.path.exists(each[0]) and stamp(each[0]) != each:
            raise OutlastError(
                f"{name}: {shown(each[0])} has changed since it was split, so its shards may not belong together. "
                f"Run again to check it, or add --redo stage={stage.spec.name}."
            )
    return Merged(name, target, len(paths), missing)


def _join(paths: list[str], target: str, abandoned: threading.Event) -> None:
    def each_path() -> Iterator[str]:
        for path in paths:
            if abandoned.is_set():
                raise OutlastError("the merge was cancelled")
            yield path

    parent, name = os.path.split(os.path.abspath(target))
    os.makedirs(parent, exist_ok=True)
    for stale in glob.glob(glob.escape(os.path.join(parent, f".{name}.merging-")) + "*"):
        _remove(stale)
    draft = os.path.join(parent, f".{name}.merging-{os.urandom(4).hex()}")
    try:
        if folders := [path for path in paths if os.path.isdir(path)]:
            _join_folders(each_path(), draft, target, len(folders) == len(paths))
            return
        if kind_of(target) == "parquet":
            _join_parquet(each_path(), draft)
        else:
            _join_text(each_path(), draft, target)
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        _remove(draft)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)


def _join_folders(paths: Iterator[str], draft: str, target: str, are_all_folders: bool) -> None:
    if not are_all_folders:
        raise OutlastError(
            f"Some shards of {shown(target)} wrote a folder and some a file. Make them agree, and use --redo."
        )
    if os.path.exists(target) and not all(re.fullmatch(r"shard-\d+", name) for name in os.listdir(target)):
        raise OutlastError(f"{shown(target)} holds files that no merge put there. Move them, or name another path.")
    for path in paths:
        shutil.copytree(path, os.path.join(draft, os.path.basename(path).partition(".")[0]), symlinks=True)
    if os.path.exists(target):
        os.rename(target, draft + "-old")
    os.rename(draft, target)
    _remove(draft + "-old")


def _join_parquet(paths: Iterator[str], draft: str) -> None:
    parquet = parquet_module()
    with contextlib.ExitStack() as stack:
        writer, first = None, ""
        for path in paths:
            try:
                source = parquet.ParquetFile(path)
            except ValueError as error:
                raise OutlastError(
                    f"{shown(path)} is not Parquet ({error}). Mend the script, and use --redo."
                ) from None
            if source.metadata.num_rows == 0:  # its types are often a guess
                first = first or path
                continue
            if writer is None:
                writer, first = stack.enter_context(parquet.ParquetWriter(draft, source.schema_arrow)), path
            if not source.schema_arrow.equals(writer.schema):
                ours, theirs = (
                    ", ".join(f"{f.name}: {f.type}" for f in each) for each in (source.schema_arrow, writer.schema)
                )
                raise OutlastError(
                    f"{shown(path)} has the schema ({ours}), but {shown(first)} has ({theirs}). Make them agree, and "
                    "use --redo."
                )
            for batch in source.iter_batches(8192):
                writer.write_batch(batch)
        if writer is None:
            shutil.copyfile(first, draft)


def _join_text(paths: Iterator[str], draft: str, target: str) -> None:
    kind, header = kind_of(target), None
    may_be_text = kind != "text" or suffix_of(target) in _TEXT_SUFFIXES  # all else is joined byte for byte
    with open(draft, "w+b") as out:
        for path in paths:
            with open(path, "rb") as raw:
                is_packed = raw.read(2) == b"\x1f\x8b" and (may_be_text or target.lower().endswith(".gz"))
            with _naming_damage(path), gzip.open(path) if is_packed else open(path, "rb") as source:
                is_text = may_be_text and b"\0" not in source.read(8192)
                start = source.seek(3 if source.seek(0) == 0 and is_text and source.read(3) == b"\xef\xbb\xbf" else 0)
                if kind in ("csv", "tsv") and (own := _header(source)):
                    if header and own.rstrip(b"\r\n") != header[0].rstrip(b"\r\n"):
                        raise OutlastError(
                            f"{shown(path)}:1: its header differs from that of {shown(header[1])}. "
                            "Each shard's output must start with the same header. Mend the script, and use --redo."
                        )
                    start, header = start + len(own) * bool(header), header or (own, path)
                source.seek(start)
                if target.lower().endswith(".gz"):
                    with gzip.GzipFile(fileobj=out, mode="wb", compresslevel=6, filename="", mtime=0) as packed:
                        last = b"\n"
                        while data := source.read(1 << 20):
                            last = data[packed.write(data) - 1 :]
                        packed.write(b"\n" if is_text and last != b"\n" else b"")
                    continue
                if not is_packed:
                    stop = os.fstat(source.fileno()).st_size
                    copy_range(path, start, stop, out.fileno())
                    source.seek(max(start, stop))
                while data := source.read(1 << 20):  # also whatever a stale size has hidden
                    write_all(out.fileno(), data)
                if is_text:
                    end_line(out.fileno())
                # Starts the write to disk now, so that the sync at the end has little left to wait for.
                os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise OutlastError(f"{shown(path)} is damaged gzip ({error}). Run that shard again with --redo.") from None


def _header(source: BufferedIOBase) -> bytes:
    """The first line, and more while a quoted name is open."""
    header = source.readline(rows.MAX_RECORD_BYTES)
    while header.count(b'"') % 2 and len(header) < _LONGEST_HEADER and (line := source.readline(_LONGEST_HEADER)):
        header += line
    return header
