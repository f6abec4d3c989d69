"""Allocations: the jobs that a batch scheduler runs our agents in. Nothing here knows one particular scheduler.

`provisioner` is the place to start. It keeps each `allocation` up to date from the scheduler's answers, asks `planner`
what to submit, drain and cancel, and carries that out. `limits` learns what the site allows, and `tuning` has the
constants. A pool is the allocations that can run the same tasks, and a slot is the room for one task.

The scheduler is the judge of what fits. In `core/provision/batch`, `sizing.py` and `walltime.py` cut a job for the
waiting tasks, by what the site announces. `limits.py` narrows that by refusals and by what stays pending. What it
learns is not journalled, since limits change and a new coordinator finds them again in a few calls. Each of the
planner's rules has a test that fails without it.
"""
