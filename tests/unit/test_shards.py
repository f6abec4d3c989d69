"""Splitting and merging."""

import csv
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from subjects.shards import shards_of

from outlast.agent.staging.splits import extract
from outlast.base.errors import OutlastError
from outlast.shards.merge.drafts import write_whole
from outlast.shards.split import ranges as splitting
from outlast.shards.split import survey
from outlast.shards.split.finding import Input


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "csv.gz", "jsonl.gz"])
def test_no_record_is_ever_cut_lost_or_moved(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(survey, "STRIDE", 3)
    rows = st.lists(st.text('a,;\t"\n\u2028é', max_size=4).map(lambda cell: ["x", cell]), min_size=1, max_size=9)
    delimiter = "\t" if kind == "tsv" else ","

    def saved(records, ending, bom, blanks, final):
        def line(record):
            csv.writer(out := io.StringIO(), delimiter=delimiter).writerow(record)
            return json.dumps(record, ensure_ascii=False) if "json" in kind else out.getvalue()[:-2]

        lines = map(line, records if "json" in kind else [["h1", "h2"], *records])
        return ("\ufeff" * bom + (ending * (1 + blanks)).join(lines) + ending * final).encode()

    @given(
        st.lists(rows, min_size=1, max_size=3),
        st.integers(1, 12),
        st.sampled_from(["\n", "\r\n"]),
        *[st.booleans()] * 4,
    )
    def check(files, number, ending, bom, blanks, final, by_rows):
        saves = {f"{place}.{kind}": saved(records, ending, bom, blanks, final) for place, records in enumerate(files)}
        found = []
        try:
            shards = shards_of(tmp_path, saves, *((None, number) if by_rows else (number, None)))
        except OutlastError as error:
            assert kind == "tsv" and "read in two ways" in str(error)
            return
        for shard in shards:
            if "json" in kind:
                found.append([json.loads(line.decode()) for line in shard.split(b"\n")[:-1]])
            else:
                header, *records = csv.reader(io.StringIO(shard.decode(), newline=""), delimiter=delimiter)
                assert header == ["h1", "h2"]
                found.append(records)
        assert [record for shard in found for record in shard] == [record for records in files for record in records]
        sizes = list(map(len, found))
        assert set(sizes[:-1]) <= {number} if by_rows else len(sizes) == number and max(sizes) - min(sizes) <= 1

    check()


def test_a_large_input_is_cut_by_size_at_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "READ_THROUGH_BYTES", 0)
    monkeypatch.setattr(survey, "CHECKED_AT_LEAST", 0)

    @given(st.lists(st.text("ab", max_size=20).map(json.dumps), min_size=1, max_size=9), st.integers(1, 12))
    def check(lines, count):
        shards = shards_of(tmp_path, {"a.jsonl": "\n".join(lines).encode(), "b.jsonl": b"1\n"}, count)
        assert [line for shard in shards for line in shard.decode().splitlines()] == [*lines, "1"]

    check()
    (tmp_path / "a.jsonl").write_text("1\n" * 50 + "{oops\n" + "1\n" * 9)
    sound, torn = splitting.split(Input([str(tmp_path / "a.jsonl")]), {"count": 2}, 9).splits
    extract(sound, str(tmp_path / "shard"))
    with pytest.raises(OutlastError, match=r"a\.jsonl:51: this is not JSON"):
        extract(torn, str(tmp_path / "shard"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": b'{}\n\n{"a": 1,}\n'}, "a.jsonl:3: this is not JSON"),
        ({"a.csv": b'a,b\n"1\n2",3\n4,"5\n6,7\n'}, "a.csv:4: this row cannot be read"),
        ({"a.csv": b"a,b\n1,2,3\n"}, "a.csv:2: this row has 3 cells, but the header has 2"),
        ({"a.tsv": b'n\ttext\n1\t"Best ever\n2\tFine\n3\tA 27"\n4\tDull\n'}, "a.tsv:2: .* read in two ways"),
        ({"a.csv": b"id,lane\nS1,1\n[Cloud_Settings],\nx,y\n"}, "a.csv:3: .Cloud_Settings. begins another section"),
        ({"a.json": b'[\n  {"a": 1}\n]\n'}, "a.json:1: this is one JSON document"),
        ({"a.tar": bytes(257) + b"ustar\0" + bytes(999)}, "a.tar:1: this is not text.*`files`"),
        ({"a.csv": b"a,b\n1,2\n", "b.csv": b"b,a\n1,2\n"}, "b.csv:1: its columns differ"),
        ({"a.txt": b""}, "a.txt:1: there are no records"),
    ],
)
def test_malformed_input_is_named(tmp_path, files, message):
    with pytest.raises(OutlastError, match=message):
        shards_of(tmp_path, files, 2)


@pytest.mark.parametrize(
    "saved", [b"My title\na,b\n1,2\n3,4\n", b"My title,\n\na,b\n1,2\n \n3,4", "a,b\n1,2\n3,4\n".encode("utf-16")]
)
def test_a_sheet_as_people_save_it_gives_the_clean_ones_shards(tmp_path, saved):
    assert shards_of(tmp_path, {"a.csv": saved}, 2) == [b"a,b\n1,2\n", b"a,b\n3,4\n"]


@pytest.mark.parametrize("overlap_at", range(5))
def test_merges_that_overlap_each_leave_a_whole_folder(tmp_path, overlap_at):
    target, overlaps = tmp_path / "merged", [overlap_at]

    def write(draft):
        for shard in range(5):
            os.makedirs(f"{draft}/shard-{shard}")
            if shard in overlaps:
                overlaps.clear()
                write_whole(str(target), write)

    (tmp_path / ".merged.merging-of-one-that-was-killed").mkdir()
    write_whole(str(target), write)
    assert len(os.listdir(target)) == 5 and os.listdir(tmp_path) == ["merged"]
