"""A merge target is what the run says it is."""

import os

import pytest

from outlast.base.errors import OutlastError
from outlast.shards.merge.drafts import write_whole


def test_a_draft_that_is_no_longer_wanted_leaves_the_target_alone(tmp_path):
    def refuse():
        raise OutlastError("superseded")

    (tmp_path / "out").write_text("newer")
    with pytest.raises(OutlastError):
        write_whole(str(tmp_path / "out"), lambda draft: open(draft, "w").close(), refuse)
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "newer"
