"""The `map` key: rows through Python, in workers that load once."""

import contextlib
import pickle
import urllib.error
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import shard_of

from outlast.protocol.body import Map
from outlast.worker.map.bad_rows import Control, ShardFailedError
from outlast.worker.map.bisection import Sifter
from outlast.worker.map.encoding import TextEncoding
from outlast.worker.map.failures import Failed, failure_of
from outlast.worker.map.host.exchange import Returned
from outlast.worker.map.pipeline import Pipeline
from outlast.worker.map.saved_rows import Origin, SavedRows, Stretch
from outlast.worker.map.shard import Opened


class FakeFunction:
    """Rows are numbers. It is down for the calls whose numbers are in `outage`, and makes bytes of the `unwritable`."""

    def __init__(self, raising, deadly, spoiling, unwritable, outage):
        self.raising, self.deadly, self.spoiling, self.outage = raising, deadly, spoiling, outage
        self.unwritable, self.calls, self.is_spoilt = unwritable, 0, False
        self.answer = self.queued = None

    def send(self, pickled):
        assert self.answer is None
        rows = pickle.loads(pickled)
        self.calls += 1
        self.is_spoilt |= not self.spoiling.isdisjoint(rows)
        if not self.deadly.isdisjoint(rows):
            self.stop()
            self.answer = Failed("died", is_deadly=True)
        elif self.is_spoilt or self.calls in self.outage or not self.raising.isdisjoint(rows):
            self.answer = Failed("raised")
        else:
            self.answer = Returned(pickle.dumps([b"" if row in self.unwritable else row for row in rows]), b"", 0)

    def queue(self, pickled):
        self.queued = pickled if self.calls % 2 else None  # some are too large
        return self.queued is not None

    def receive(self):
        answer, queued, self.answer, self.queued = self.answer, self.queued, None, None
        if queued and isinstance(answer, Returned):
            self.send(queued)
        return answer

    def stop(self):
        self.is_spoilt, self.answer = False, None


JSON_LINES = TextEncoding(is_json=True)
BAD = st.sets(st.integers(1, 39), max_size=3)


@given(BAD, BAD, BAD, BAD, st.integers(1, 16), st.integers(2, 60), st.integers(0, 30), st.booleans())
def test_the_rejects_are_the_bad_rows_whenever_an_outage_comes(
    tmp_path_factory, raising, deadly, spoiling, unwritable, size, start, length, has_room_to_spare
):
    function = FakeFunction(raising, deadly, spoiling, unwritable, range(start, start + length))
    folder, suspected, bad = str(tmp_path_factory.mktemp("rows")), set(), raising | deadly | spoiling | unwritable
    opened = Opened({"parts": []}, SimpleNamespace(read=lambda: range(40)), JSON_LINES)
    body = Map("", size, 40 if has_room_to_spare else len(bad))
    for attempt in range(1, 40):
        shard = shard_of(opened, f"{folder}/out", body, Control([0]), attempt, suspected)
        with contextlib.suppress(ShardFailedError):
            with shard.mapping():
                Sifter(Pipeline(function, shard), shard).sift()
            if not (reply := shard.finish()).code:
                break
            suspected.update(reply.suspects)
        function.stop()
    assert {each.row for each in shard.bad_rows.rejects} == bad
    assert list(map(int, Path(folder, "out").read_text().split())) == [row for row in range(40) if row not in bad]


def test_saved_rows_that_are_torn_overlapping_or_of_another_version_are_not_used(tmp_path):
    def attempt(number, version, *spans):
        saved = SavedRows(str(tmp_path / "own"), 1, Origin(version, "a"), JSON_LINES)
        for start, stop in spans:
            saved.add(Stretch(start, stop, parts=[bytes(range(start, stop))]), 1)
            saved.save()
        return (tmp_path / "own/saved-rows.1").rename(tmp_path / f"saved-rows.{number}")

    (tmp_path / "own").mkdir()
    attempt(1, "old", (0, 20))
    torn = attempt(2, "new", (0, 4), (4, 8), (8, 12))
    torn.write_bytes(torn.read_bytes()[:-1])
    attempt(3, "new", (6, 10), (10, 14))
    assert list(b"".join(SavedRows(str(tmp_path), 5, Origin("new", "a"), JSON_LINES).parts())) == [
        *range(8),
        *range(10, 14),
    ]
    for shard, encoding in [("a", TextEncoding(is_json=False)), ("b", JSON_LINES)]:
        assert not SavedRows(str(tmp_path), 5, Origin("new", shard), encoding, keeps_any=True).rows_in


@pytest.mark.parametrize(
    ("error", "is_of_the_site"),
    [
        (urllib.error.HTTPError("url", 500, "oops", None, None), True),
        (urllib.error.HTTPError("url", 404, "gone", None, None), False),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (OSError(28, "No space left on device"), True),
        (FileNotFoundError(2, "No such file"), False),
        (ValueError("could not convert string to float: 'Bad Gateway'"), False),
    ],
)
def test_an_error_is_the_sites_by_its_kind_and_not_by_a_rows_text(error, is_of_the_site):
    assert failure_of(error).is_of_the_site == is_of_the_site
