"""A time left is shown only while the pace so far says something of it."""

from types import SimpleNamespace as Fake

from outlast.coordinator.subscribers import RowRates
from outlast.protocol.summary import Counts, RowProgress, StageSummary
from outlast.report.progress import Pace


def summary(done, is_probing=False):
    return Fake(counts=Counts(100, 0, 100 - done, done, 0, 0), is_probing=is_probing, is_live=True, ends_at=None)


def test_the_time_left_for_tasks_gives_way_while_one_hangs_and_during_an_outage():
    pace = Pace()
    said = [pace.describe(summary(done), done / 10) for done in range(100)]
    assert said[-1] == "10 tasks/s, about 1s left"
    assert pace.describe(summary(99, is_probing=True), 10) == ""
    assert pace.describe(summary(99), 40) == "No task has ended for 30s"


def test_the_time_left_for_rows_gives_way_while_none_are_done():
    def seconds_left(done, now):
        stage = StageSummary("t", summary(0).counts, None, RowProgress(done, 100))
        rates.add_to([stage], now)
        return stage.rows.seconds_left

    rates = RowRates()
    assert [seconds_left(*each) for each in [(0, 0), (10, 1), (20, 2), (20, 5), (20, 60)]] == [None, 9, 8, 8, None]
