"""`run job.sbatch`, judged by what sbatch makes of the same script."""

import shlex

from hypothesis import given
from hypothesis import strategies as st

from outlast.backends.slurm.directives import read_header
from outlast.base.errors import OutlastError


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
