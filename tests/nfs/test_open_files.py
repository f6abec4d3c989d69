"""On NFS, a file that is open cannot be deleted, and a name that was missing stays so for a while."""

import json
import os

import pytest
from harness import Project
from nfs_guest import mounted

from outlast.base.io.retry import look_again_for


@pytest.fixture(params=["3", "4.2"], ids=["nfs3", "nfs4.2"])
def clients(request, tmp_path):
    version, name = request.param, os.urandom(4).hex()
    with mounted(version, name, tmp_path / "a") as first, mounted(version, name, tmp_path / "b", client=2) as second:
        yield first, second


@pytest.fixture
def project(clients):
    project = Project(clients[0] / "project")
    yield project
    project.close()


def test_a_reader_of_old_outputs_stops_neither_a_redo_nor_a_clean(project):
    script = 'mkdir "$OUTLAST_OUTPUT"; echo $OUTLAST_ATTEMPT | tee "$OUTLAST_OUTPUT/rows" > "$OUTLAST_TASK_DIR/state"'
    project.recipe(json.dumps({"stages": {"t": {"shards": {"count": 1, "merge": "out/"}, "run": script}}}))
    project.run()
    patterns = ".outlast/r/outputs/t/*/rows", "out/*/rows", ".outlast/r/tasks/*/state"
    paths = [next(project.path.glob(each)) for each in patterns]
    with open(paths[0]) as output, open(paths[1]), open(paths[2]):
        project.run("--redo", "stage=t")
        assert [path.read_text() for path in paths[:2]] == ["2\n", "2\n"] and output.read() == "1\n"
        assert list(project.path.glob("**/.nfs*")), "NFS has kept no file, so this shows nothing"
        assert "until the next `clean`" in project.outlast("clean", "--yes").stderr
    project.outlast("clean", "--yes")
    assert not list(project.path.glob(".outlast/.deleted-*"))


def test_a_name_that_another_client_has_made_shows_once_it_is_looked_for_again(clients):
    first, second = clients
    (first / "deep").mkdir()
    assert not (second / "deep/new").exists()
    (first / "deep/new").touch()
    assert not (second / "deep/new").exists(), "the lookup is not stale, so this shows nothing"
    look_again_for(str(second / "deep/new"))
    assert (second / "deep/new").exists()
