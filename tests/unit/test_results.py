"""`results`, the history of metrics, and sweeps of one command."""

from hypothesis import given
from hypothesis import strategies as st

from outlast.base import metrics
from outlast.core.views.leaders import is_lower_better


@given(st.lists(st.integers(-999, 999), min_size=2, max_size=400), st.lists(st.integers(0, 8000), max_size=6))
def test_a_curve_is_the_same_however_its_file_grew(tmp_path_factory, values, cuts):
    path = tmp_path_factory.getbasetemp() / "metrics"
    text = "".join(f'{{"loss": {value}}}\n' for value in values)
    growing, whole = metrics.MetricsReader(str(path)), metrics.MetricsReader(str(path))
    for cut in [*sorted(cuts), len(text)]:
        path.write_text(text[:cut])
        growing.read()
    whole.read(is_whole=True)
    curve = growing.curves()["loss"]
    assert growing.curves() == whole.curves() and growing.total == {"loss": values[-1]}
    assert (curve["low"], curve["high"], curve["points"][-1][0]) == (min(values), max(values), len(values))
    assert len(curve["points"]) <= metrics.MOST_POINTS + 1
    assert all(values[step - 1] == value for step, value in curve["points"])


def test_which_way_a_metric_is_better_goes_by_its_words():
    lower = "loss val_loss valLoss top1_err error_rate RMSE val_wer_clean fid_50k eval/runtime time_s val/ppl"
    higher = "sentiment_accuracy terrain_iou exact_answer glossary_f1 bytes_per_second costume_score acc"
    assert [name for name in [*lower.split(), *higher.split()] if is_lower_better(name)] == lower.split()
