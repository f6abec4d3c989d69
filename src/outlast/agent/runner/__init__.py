"""Takes attempts from the queue to their report: starts them, enforces their limits, and says why each ended.

`supervisor` is the place to start reading. `short_tasks` and `short_calls` are quicker ways for brief successes.

A short success has no `Attempt`. Once one task of a stage has shown that its script names no file, those like it
start from a template in a loop of their own (`agent/runner/short_tasks.py`). One that fails, lasts or reports a
metric becomes an ordinary attempt. The same goes for Python calls on a warm worker (`agent/runner/short_calls.py`).
Successes are reported every 5 ms, so those of the last moment run again if the agent is killed.

An attempt's end reads only the processes that are new, and scans them all only if it has left some.
"""
