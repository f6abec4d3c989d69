"""Run folders as each release wrote them. The samples in `samples/` never change."""

import pytest
from subjects.run_folder_formats import SAMPLES

from outlast.base.errors import OutlastError
from outlast.base.io import records
from outlast.protocol.facts import decode_fact
from outlast.rundir.folder import FORMAT, RunFolder
from outlast.store.upgrade.facts import upgrade


def keys_with_values(data):
    """Without those that the codec leaves out as defaults, and one that only a live peer needed."""
    return {key for key, value in data.items() if value and (key, value) not in (("share", 1), ("protocol", 1))} - {
        "edition"
    }


@pytest.mark.parametrize(
    "sample", ["3/run", "2/run", "1-sources/run", "1/run", "1-interrupted/run", "1-workers/run", "1-workers/calls"]
)
def test_nothing_that_a_release_stored_is_passed_over(sample):
    """Reading ignores keys that it does not know, so a key that was renamed by mistake would vanish quietly."""
    batches = records.Tail(str(SAMPLES / sample / "journal/1.jsonl")).read_all()
    stored = [data for batch in batches for data in batch]
    assert len(stored) > 10
    for data in stored:
        fact = decode_fact(data if sample.startswith(f"{FORMAT}/") else upgrade(data))
        assert keys_with_values(data) <= keys_with_values(fact.to_json())


def test_there_is_a_sample_of_every_format():
    assert all((SAMPLES / f"{number}/run/run.json").exists() for number in range(1, FORMAT + 1))


@pytest.mark.parametrize(
    ("keys", "for_stage", "for_node"),
    [({}, True, True), ({"cause": "not_started"}, True, False), ({"resumes": True}, False, False)],
)
def test_an_older_failure_still_counts_towards_an_outage_and_against_its_node(keys, for_stage, for_node):
    fact = upgrade({"t": "failed", "cause": "transient", "likeness": "transient:x", "next": "again", "wall": 90} | keys)
    assert (fact["counts_for_stage"], fact["counts_for_node"], fact["is_long"]) == (for_stage, for_node, True)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_bytes(records.encode({"format": 99, "id": "x"}))
    with pytest.raises(OutlastError, match="newer outlast"):
        RunFolder.open(tmp_path)
