"""A user's batch script, run inside a job of ours as if that were its own.

Wrappers of Slurm's commands come first on its PATH. They tell the agent what the script does to its own job.

A batch script's options are not interpreted, but passed on, so that Slurm builds the job that the script asked for.
The agent then stands where the script would, and starts it with the job's own variables.

A batch script keeps its job by a real requeue, since `srun` and `scontrol` need a real id. The retry policy still
decides whether the task runs again. Each start of the job has a new agent, which is reserved for that task
(`core/provision/batch/requeues.py`), and a job that no task waits for is cancelled. Listings of the queue that began
before a requeue are ignored for that job, since they show its last start.

A batch script is judged by its calls, and not by its text. Wrappers for Slurm's commands
(`agent/schedulers/slurm/batch`) append what the script asks for to a file, and `agent/attempts/batch.py` takes that
into its verdict. Slurm sends the script's `--signal` to the agent, which passes it on, and so knows that the script
was warned.
"""
