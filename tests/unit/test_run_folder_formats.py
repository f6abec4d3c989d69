"""Run folders as each release wrote them. The samples in `samples/` never change."""

import pytest
from subjects.run_folder_formats import SAMPLES

from outlast.base.errors import OutlastError
from outlast.base.io import records
from outlast.protocol.facts import decode_fact
from outlast.rundir.folder import RunFolder
from outlast.store.upgrade.facts import upgrade


def keys_with_values(data):
    """Without those that the codec leaves out as defaults, and one that only a live peer needed."""
    return {key for key, value in data.items() if value and (key, value) not in (("share", 1), ("protocol", 1))} - {
        "edition"
    }


@pytest.mark.parametrize(
    "sample", ["2/run", "1-sources/run", "1/run", "1-interrupted/run", "1-workers/run", "1-workers/calls"]
)
def test_nothing_that_a_release_stored_is_passed_over(sample):
    """Reading ignores keys that it does not know, so a key that was renamed by mistake would vanish quietly."""
    batches = records.Tail(str(SAMPLES / sample / "journal/1.jsonl")).read_all()
    stored = [data for batch in batches for data in batch]
    assert len(stored) > 10
    for data in stored:
        assert keys_with_values(data) <= keys_with_values(decode_fact(upgrade(data)).to_json())


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_bytes(records.encode({"format": 99, "id": "x"}))
    with pytest.raises(OutlastError, match="newer outlast"):
        RunFolder.open(tmp_path)
