"""`run job.sbatch`, judged by what sbatch makes of the same script."""

import shlex

from hypothesis import given
from hypothesis import strategies as st

from outlast.base.errors import OutlastError
from outlast.formats.sbatch.directives import read_header
from outlast.formats.sbatch.values import read_array, read_begin, read_signal


def options_in(line):
    return [(each.name, each.value) for each in read_header(f"#!/bin/sh\n#SBATCH {line}\n", "f", {}).directives]


@given(st.text("ab #'\"=%$-\t", min_size=1), st.sampled_from(["--job-name=", "--job-name ", "--job=", "-J ", "-J"]))
def test_every_spelling_of_an_option_gives_its_value(value, spelling):
    assert options_in(f"{spelling}{shlex.quote(value)} -c 2 # -N 3") == [("job-name", value), ("cpus-per-task", "2")]


@given(
    st.lists(
        st.sampled_from([*["-", "--", "-J", "-c2", "-Hv", "--mem", "--m", "--x", "=", "'", '"', "\\", "#", "a"], " "]),
        max_size=8,
    )
)
def test_any_line_is_read_or_refused_by_its_number(parts):
    try:
        assert all(name for name, _ in options_in("".join(parts)))
    except OutlastError as error:
        assert str(error).startswith("f:2: ")


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20), st.integers(1, 4)), min_size=1, max_size=4))
def test_an_array_has_each_index_of_its_ranges_once(ranges):
    array = read_array(",".join(f"{first}-{first + more}:{step}" for first, more, step in ranges) + "%3")
    expected = {first + each for first, more, step in ranges for each in range(0, more + 1, step)}
    assert (array.indices, array.limit) == (sorted(expected), 3)


PIECES = [
    *"0123456789:-,%@+/.T ²",
    "now",
    "B:",
    "USR1",
    "pm",
    "hours",
    "tomorrow",
    "noon",
    "9999",
    "999999999",
    "weeks",
]


@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_any_value_is_read_or_refused_in_our_own_words(text):
    for read in (read_array, read_signal, lambda text: read_begin(text, 1.8e9)):
        try:
            assert read(text) is not None
        except ValueError as error:
            assert "Write it like" in str(error)


PBS = [
    "-l",
    " ",
    " -l ",
    "-N",
    "-m",
    "-V",
    "nodes=2",
    ":ppn=",
    "ncpus=4",
    ":mpiprocs=",
    "mem=",
    "0",
    "2",
    "gb",
    ",",
    "²",
    "'",
]


@given(st.lists(st.sampled_from(PBS), max_size=8).map("".join))
def test_any_line_for_pbs_is_read_or_refused_by_its_number(text):
    try:
        assert all(each.name for each in read_header(f"#!/bin/sh\n#PBS {text}\n", "f", {}).directives)
    except OutlastError as error:
        assert str(error).startswith("f:2: ")
