"""What commands say and how they exit, where a run is not simply a success or a failure."""


def test_stop_on_exit_frees_the_nodes(site):
    site.recipe("stages: {t: {matrix: {n: [1, 2, 3]}, resources: {gpus: 1}, run: 'mark start; await go'}}")
    command = site.start("run", "r.yaml", "--on", "quick", "--stop-on-exit")
    site.await_marks("start", 3)
    command.kill()
    site.assert_clean()
    assert "--stop-on-exit has ended" in site.outlast("status", code=3).stdout


def test_stats_names_the_slurm_job(site):
    site.recipe("stages: {t: {shards: {count: 2}, run: echo $SLURM_JOB_ID}}")
    site.run("--on", "quick")
    for shard in site.json("stats")["per_shard"]:
        assert site.outlast("logs", shard["id"]).stdout == f"{shard['slurm_job_id']}\n"
