"""What a run shows to the other users of a machine."""

import os
import stat

import pytest
import testbed
from harness import unavailable
from subjects.privacy import SECRET


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("is_there", [False, True])
def test_a_new_run_folder_is_private_and_stays_as_its_owner_sets_it(project, is_there):
    folder = project.path / "run"
    if is_there:
        folder.mkdir(0o755)
    project.recipe("stages: {t: {run: 'true'}}")
    assert project.start("run", "r.yaml", "--dir", folder, umask=0o022).wait() == 0 and mode(folder) == 0o700
    folder.chmod(0o750)
    project.run("--dir", folder, "--fresh")
    assert mode(folder) == 0o750 and mode(folder / "salt") == 0o600 and mode(folder / "summary.json") == 0o644


@pytest.mark.parametrize("wrap", ["", "wrap: [env, -i, PATH=$PATH, MARKS=$MARKS],"])
def test_no_script_is_on_a_command_line(project, wrap):
    look = f": {SECRET}; cat /proc/[0-9]*/cmdline >> {project.path}/seen-%s 2>/dev/null || true"
    site = f"{{backend: local, setup: '{look % 'site'}', health: '{look % 'health'}', notify: {{run: '{look % 'notice'}; touch told'}}}}"
    project.write("config/outlast/sites.yaml", f"sites: {{local: {site}}}")
    project.recipe(f"stages: {{t: {{{wrap} setup: '{look % 'setup'}', run: '{look % 'run'}'}}}}")
    project.run()
    testbed.until((project.path / "told").exists)
    for name in ("site", "health", "notice", "setup", "run"):
        seen = (project.path / f"seen-{name}").read_bytes()
        assert b"pipefail" in seen and SECRET.encode() not in seen


def test_a_merge_target_keeps_its_mode(project):
    project.write("out.txt", "old").chmod(0o600)
    project.recipe("stages: {t: {shards: {count: 2, merge: out.txt}, run: echo new > $OUTLAST_OUTPUT}}")
    project.run()
    assert project.read("out.txt") == "new\nnew\n" and mode(project.path / "out.txt") == 0o600


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: folder.chmod(0o770), "Other users can write"),
        (lambda folder: (folder / "journal/1.jsonl").chmod(0o666), "Other users can write"),
        (lambda folder: os.chown(folder, 65534, -1), "another user's"),
    ],
    ids=["folder", "journal", "owner"],
)
def test_an_executor_loads_no_results_that_another_user_could_have_written(project, spoil, said):
    unavailable("giving a folder away needs root" if os.geteuid() and "another" in said else None)
    program = (
        "import outlast\nwith outlast.Executor(dir='calls') as e: print(e.using(name='a').submit(abs, -1).result())"
    )
    project.python(program)
    spoil(project.path / "calls")
    done = project.python(program, code=1)
    assert said in done.stderr and done.stdout == ""
