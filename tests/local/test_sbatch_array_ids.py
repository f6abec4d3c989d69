"""Work that is replaced must not find its old files under the array's id, and work that goes on must."""

import json

from subjects.array_results import results, write_script


def results_after(project, *flags, code=0):
    project.outlast("run", "job.sh", "--on", "local", *flags, code=code)
    return results(project)


def test_an_edit_or_a_redo_gives_a_new_id_and_a_retry_does_not(project):
    write_script(project, "a")
    project.touch("broken-2")
    assert results_after(project, code=1) == ["aaa"]
    write_script(project, "b")
    assert results_after(project, code=1) == ["aaa", "bbb"]
    (project.path / "broken-2").unlink()
    assert results_after(project) == ["aaa", "bbb"]
    assert results_after(project, "--redo", "index=1") == ["aaa", "bbb", "b"]
    assert results_after(project, "--fresh") == ["aaa", "bbb", "b", "bbb"]


def test_what_failed_elements_have_left_is_not_used_after_an_edit(project):
    write_script(project, "a")
    for index in "123":
        project.touch(f"broken-{index}")
    assert results_after(project, code=1) == results_after(project, code=1) == ["aaa"]
    write_script(project, "b")
    assert "stale" not in project.outlast("run", "job.sh", "--on", "local", code=1).text
    assert results(project) == ["aaa", "bbb"]
    write_script(project, "c")
    assert results_after(project, "--stale", "keep", code=1) == ["aaa", "bbb"]


def test_only_the_combination_whose_input_has_changed_gets_a_new_id(project):
    write_script(project, '"$(cat "$2")"')
    project.recipe("stages: {t: {sbatch: [job.sh, $x, $x.txt], matrix: {x: [p, q]}, inputs: [$x.txt]}}")
    project.write("p.txt", "a")
    project.write("q.txt", "a")
    project.run("--on", "local")
    project.write("q.txt", "b")
    project.run("--on", "local")
    assert (results(project, "p"), results(project, "q")) == (["aaa"], ["aaa", "bbb"])


def test_an_element_that_is_retried_after_an_edit_is_stale(project):
    write_script(project, '"$(cat in.txt)"')
    with (project.path / "job.sh").open("a") as script:
        script.write('[ "$SLURM_RESTART_COUNT" ] || { mark written; await edited; exit 1; }\n')
    project.recipe("stages: {t: {sbatch: job.sh, inputs: [in.txt], retries: 1}}")
    project.write("in.txt", "a")
    project.run("--on", "local", "--cpus", "3", "--detach")
    project.await_marks("written", 3)
    project.write("in.txt", "b")
    project.touch("edited")
    assert "in.txt" in project.outlast("wait", code=3).text
    assert results(project) == ["aaa"]
    project.run("--on", "local")
    assert results(project) == ["aaa", "bbb"]


def test_a_result_from_old_files_that_were_kept_says_so(project):
    write_script(project, "a")
    project.touch("broken-2")
    results_after(project, code=1)
    write_script(project, "b")
    results_after(project, "--stale", "keep", code=1)
    (project.path / "broken-2").unlink()
    assert results_after(project) == ["aaa"]
    rows = json.loads(project.outlast("results", "--json").stdout)["results"]
    assert [row.get("kept") for row in rows] == [True] * 3
