"""`Executor` as the standard library's executors are, its warm workers, and the keywords that it shares with `Pool`."""

import functools
import os

from hypothesis import given
from hypothesis import strategies as st

from outlast.api.serialize.digests import digest_of
from outlast.protocol.worker import Advanced, ReportReader, RowsRunOut, WorkerReply, report_lines


@given(
    st.lists(
        st.binary(max_size=20)
        | st.just(b"\0mar")
        | st.sampled_from([Advanced("a-1"), RowsRunOut("a-2")])
        | st.sampled_from([WorkerReply(), WorkerReply(result="x" * 9000)])
    ),
    st.integers(3, 5000),
)
def test_reports_are_told_from_output_however_they_are_cut(parts, size):
    parts = [*parts, WorkerReply()]
    stream = b"".join(part if isinstance(part, bytes) else b"".join(report_lines("marker", part)) for part in parts)
    reader = ReportReader("marker")
    heard = [part for at in range(0, len(stream), size) for part in reader.feed(stream[at : at + size])]

    def flat(found):
        return [each for part in found for each in (part if isinstance(part, bytes) else [(type(part), *part)])]

    assert flat(heard) == flat(parts)


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.frozensets(st.text(max_size=2)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_digests_agree_for_copies_and_never_for_other_values(one, other):
    assert digest_of(one) == digest_of(eval(repr(one)))
    assert one == other or digest_of(one) != digest_of(other)
    assert one == other or digest_of(lambda: one, with_code=False) != digest_of(lambda: other, with_code=False)


def test_a_closed_over_value_counts_wherever_it_is():
    def wrapped(value):
        return functools.wraps(os.path.join)(lambda: value)

    def in_a_property(value):
        class Holder:
            own = property(lambda self: value)

        return Holder()

    for make in (wrapped, in_a_property):
        assert (
            digest_of(make(1), with_code=False)
            == digest_of(make(1), with_code=False)
            != digest_of(make(2), with_code=False)
        )
