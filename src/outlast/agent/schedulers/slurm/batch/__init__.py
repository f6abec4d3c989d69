"""A user's batch script, run inside a job of ours as if that were its own.

Wrappers of Slurm's commands come first on its PATH. They tell the agent what the script does to its own job.
"""
