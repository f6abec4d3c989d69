"""The stage key `sbatch`, and the commands in `run` that are a mistake for it."""

import pytest
from subjects.sbatch_stages import REPORT, write_chain


def test_a_chain_of_scripts_runs_in_order_and_an_edit_repeats_only_what_follows_it(project):
    write_chain(project)
    project.run("-j", 2)
    assert project.read("copy") == REPORT and len(project.marks("ran")) == 6
    project.write("report.sbatch", project.read("report.sbatch").replace("model-*", "model-0.1-1"))
    project.run("-j", 2)
    assert project.read("copy") == "data 0.1 a b 2\n" and len(project.marks("ran")) == 7


def test_a_script_that_cancels_its_array_spares_the_other_values_of_the_matrix(project):
    project.write(
        "a.sbatch",
        "#!/bin/bash\n#SBATCH --array=1-3 -o /dev/null\n"
        '[ "$1$SLURM_ARRAY_TASK_ID" != a1 ] || scancel --state=PENDING $SLURM_ARRAY_JOB_ID\n'
        'touch "ran-$1$SLURM_ARRAY_TASK_ID"',
    )
    project.recipe("stages: {t: {sbatch: [a.sbatch, $x], matrix: {x: [a, b]}, max_parallel: 1}}")
    project.run(code=3)
    assert sorted(path.name[4:] for path in project.path.glob("ran-*")) == ["a1", "b1", "b2", "b3"]


@pytest.fixture
def scripts(project):
    project.write("a.sbatch", "#!/bin/bash\n#SBATCH --array=1-2\nmark ran\n")
    project.write("gpu.sbatch", "#!/bin/bash\n#SBATCH --gres=gpu:1\nmark ran\n")
    project.write("later.sbatch", "#!/bin/bash\n#SBATCH --dependency=afterok:1\nmark ran\n")
    project.tool("sbatch", "#!/bin/sh\n")
    return project


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("run: sbatch a.sbatch", "as soon as sbatch has queued its job. Use the stage key `sbatch: FILE`"),
        ("run: 'for x in 1 2; do X=$x /usr/bin/sbatch a.sbatch; done'", "as soon as sbatch has queued"),
        ("run: 'id=$(sbatch --parsable a.sbatch)'", "as soon as sbatch has queued"),
        ("run: 'id=\"$(sbatch --parsable a.sbatch)\"; squeue --me'", "as soon as sbatch has queued"),
        ("run: ls | xargs -n1 sbatch", "as soon as sbatch has queued"),
        ("run: srun bash -eo pipefail a.sbatch", "ignore the --array of a.sbatch"),
        ("run: source a.sbatch", "ignore the --array of a.sbatch"),
        ("run: bash a.sbatch", "ignore the --array of a.sbatch. Use the stage key `sbatch: a.sbatch`"),
        ("run: ./gpu.sbatch, resources: {cpus: 2}", "ignore the GPUs of ./gpu.sbatch"),
        ("sbatch: b.sbatch", 'there is no file "b.sbatch"'),
        ("sbatch: later.sbatch", "later.sbatch:2: --dependency cannot be honoured"),
        ("sbatch: a.sbatch, run: 'true'", "`sbatch` stands in place of `run`"),
        ("sbatch: a.sbatch, resources: {cpus: 2}", "its #SBATCH lines give its size"),
        ("sbatch: a.sbatch, matrix: {index: [1]}", '"index" is taken by the script\'s --array'),
        ("sbatch: ''", "this is empty"),
        ("sbatch: a.sbatch --seed 1", "Give a script and its arguments as a list"),
    ],
)
def test_a_stage_that_would_not_do_what_its_script_says_is_refused(scripts, keys, said):
    scripts.recipe(f"stages:\n  t: {{{keys}}}")
    error = scripts.run(code=2).stderr
    assert said in error and ":2" in error and not scripts.marks("ran")


@pytest.mark.parametrize(
    "keys",
    [
        "run: sbatch --wait a.sbatch",
        "run: 'echo \"now sbatch a.sbatch; bash a.sbatch\" # sbatch a.sbatch'",
        'run: "cat <<END\\nsbatch a.sbatch\\nEND"',
        "run: bash a.sbatch, matrix: {i: [1]}, env: {SLURM_ARRAY_TASK_ID: $i}, resources: {mem: 200M}",
    ],
)
def test_a_command_that_waits_or_only_speaks_of_sbatch_is_run(scripts, keys):
    scripts.recipe(f"stages:\n  t: {{{keys}}}")
    scripts.run()
    assert scripts.status()["counts"]["succeeded"] == 1
