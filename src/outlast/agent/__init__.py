"""Runs tasks on one node. It needs only the standard library of Python 3.9, so that it can be sent to a bare host.

`guardian` is the entry point, and `loop` the place to start reading. Each subpackage imports only those after it in
this list: `tools`, `health`, `runner`, `workers`, `attempts`, `launch`, `schedulers`, `node`, `staging`.

Each agent has a guardian, its parent. Both are subreapers, and whichever survives kills the tasks. The guardian also
watches the lease, and starts a coordinator when it is vacant.

The agent's loop uses no path or pattern of the user's. Any path may be on a mount that hangs, and any pattern may
never end. So paths are used on threads (`base/io/file_jobs.py`), one for each job that is under way. Patterns are
matched in other processes (`agent/attempts/matchers.py`), since `re` holds Python's lock. The loop starts only bash,
which then enters the task's folder and finds its program (`agent/node/shell.py`). A thread counts as hung when it
uses no CPU. The loop does wait for the run folder, since without that it can report nothing, and such a pause counts
against no task.

One process starts and reaps every task. Each runner process would cost megabytes, and a hung path would still hold up
all of its tasks. Threads own no process, so nothing but the loop waits for a child.
"""
