"""Input is read whole and unaltered, or is refused by cause."""

import bz2
import gzip
import lzma
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import through

from outlast.base.errors import OutlastError
from outlast.formats import extras
from outlast.formats.compression import DamagedError, unpacked
from outlast.formats.text.rows import MalformedError, checked_json_lines, json_complaint
from outlast.protocol.plan import Stage
from outlast.shards.merge.headers import have_headers
from outlast.shards.split.finding import find_input


def zstd_with_checksum(data):
    return extras.zstd().compress(data, options={extras.zstd().CompressionParameter.checksum_flag: 1})


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, gzip.compress, zstd_with_checksum])
def test_one_wrong_byte_or_a_cut_in_any_stream_never_loses_rows(tmp_path, compress):
    texts = [b"".join(b"%d\n" % number for number in range(start, start + 100)) for start in (0, 100, 200)]
    first, second, third = map(compress, texts)
    whole, path, rng = first + second + third, tmp_path / "in", random.Random(1)
    damaged = [whole[:cut] for cut in range(len(first + second) + 1, len(whole))]
    for place in range(len(first), len(whole)):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :])
    refused = 0
    for data in [whole, *damaged]:
        path.write_bytes(data)
        try:
            assert b"".join(unpacked(str(path))) == b"".join(texts)
        except DamagedError:
            assert data != whole
            refused += 1
    assert refused > 0.9 * len(damaged)


def test_xz_may_have_padding_between_its_streams(tmp_path):
    (tmp_path / "in").write_bytes(lzma.compress(b"a\n") + bytes(8) + lzma.compress(b"b" * 3_000_000) + bytes(4))
    assert b"".join(unpacked(str(tmp_path / "in"))) == b"a\n" + b"b" * 3_000_000


def test_a_parquet_page_that_fails_its_checksum_is_refused(tmp_path):
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    pq.write_table(pa.table({"a": ["sound"]}), tmp_path / "in.parquet", **options)
    (tmp_path / "in.parquet").write_bytes((tmp_path / "in.parquet").read_bytes().replace(b"sound", b"wrong"))
    with pytest.raises(DamagedError, match="checksum"):
        through(tmp_path / "in.parquet", tmp_path / "out.parquet")


@given(
    st.lists(
        st.sampled_from([b'{"a": [1]}', b"1\r", b"", b" ", b'{"a": [1', b'"x', b'y"', b"2]}", b"\xff"]), max_size=6
    )
)
def test_lines_that_are_checked_together_are_judged_as_each_alone(lines):
    filled = [line + b"\n" for line in lines if line.strip()]
    data = b"".join(line + b"\n" for line in lines)
    if any(map(json_complaint, filled)):
        with pytest.raises(MalformedError):
            checked_json_lines(data)
    else:
        assert checked_json_lines(data) == b"".join(filled)


def found_in(folder, names, pattern):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"a": [1]}), folder / name)
    stage = Stage("t", shards={"input": pattern, "count": 1}, folder=str(folder))
    return [os.path.relpath(path, folder) for path in find_input(stage, str(folder / pattern)).paths]


@pytest.mark.parametrize("pattern", ["t", "t/data", "t/data/*.parquet", "**/*.parquet"])
@pytest.mark.parametrize(
    ("marker", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_the_files_of_a_versioned_table_are_refused(tmp_path, marker, name, pattern):
    with pytest.raises(OutlastError, match=f"t is an? {name} table"):
        found_in(tmp_path, [f"t/{marker}", "t/data/a.parquet"], pattern)


@pytest.mark.parametrize(
    "names",
    [
        ["d/test-00000-of-00001.parquet", "d/train-00000-of-00001.parquet"],
        ["d/en/Test/0.parquet", "d/en/Train/0.parquet"],
        ["d/c4_train.parquet", "d/c4_validation.parquet"],
        ["d/easy-00000-of-00001.parquet", "d/hard-00000-of-00001.parquet"],
    ],
)
def test_a_folder_of_several_splits_is_refused_with_patterns_that_work(tmp_path, names):
    with pytest.raises(OutlastError, match="holds the splits") as refusal:
        found_in(tmp_path, names, "d")
    one, both = (word.rstrip(";") for word in str(refusal.value).split() if "*" in word)
    assert found_in(tmp_path, [], one) == names[:1] and found_in(tmp_path, [], both) == names


def test_partitions_and_words_that_only_hold_a_splits_name_are_no_splits(tmp_path):
    names = ["d/split=test/contest.parquet", "d/split=train/values.parquet"]
    assert found_in(tmp_path, names, "d") == names


@pytest.mark.parametrize(
    ("outputs", "rows_in", "verdict"),
    [
        (["id,score\n1,2\n", "id,score\n2,2\n"], None, True),
        (["land,2019\nch,1\n", "land,2019\nde,2\n"], 1, True),
        (["land,2019\nch,1\n", "land,2019\nde,2\n"], None, None),
        (["0,0\n1,2\n", "0,0\n3,4\n"], None, False),
        (["ok,1\nok,2\n", "ok,1\nok,3\n"], 2, None),
        (["run,0.5,0.5\na,1,2\n", "run,0.5,0.5\nb,1,2\n"], None, None),
        (["1,2\n3,4\n", "1,2\n5,6\n"], 2, False),
        (["a,1\nb,2\n", "c,3\nd,4\n"], 2, False),
        (["ok,1\nok,1\n", "ok,1\nok,3\n"], None, False),
        (["cat\ndog\n", "cat\nfox\n"], 2, None),
        (["cat\ncat\n", "cat\nfox\n"], 2, False),
    ],
)
def test_equal_first_lines_are_a_header_or_rows_only_where_that_is_plain(tmp_path, outputs, rows_in, verdict):
    for place, text in enumerate(outputs):
        (tmp_path / str(place)).write_text(text)
    split = rows_in and {"rows": rows_in, "delimiter": "", "parts": []}
    splits = {str(tmp_path / str(place)): split for place in range(len(outputs))}
    if verdict is None:
        with pytest.raises(OutlastError, match="header: false"):
            have_headers(splits)
    else:
        assert have_headers(splits) is verdict
