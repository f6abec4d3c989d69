"""Finding runs and looking into them: `ls`, `clean`, names, `shell` and `logs -f`."""

from subjects.slurm import sweep


def test_a_shell_on_slurm_has_the_tasks_resources_and_gives_them_back(site):
    site.recipe(sweep(1, resources={"cpus": 2, "gpus": 1, "mem": "200M"}))
    site.run("--on", "slurm")
    look = 'echo "$i $CUDA_VISIBLE_DEVICES $OUTLAST_MEM_MB $(hostname)"; srun hostname; squeue -h -o "%j %C"'
    assert site.outlast("shell", "t", stdin=look).stdout == "1 0 200 n1\nn1\nr.shell 2\n"
    site.assert_clean()
