"""The detached process that feeds the core and carries out its commands.

`outlast run` starts its coordinator before it reads the recipe, so that the two load side by side. That one is told
its run folder on its input, and ends if it is told none.

A step costs what has happened, however many stages there are. Work that must see them all is done now and then, under
a `Throttle`. `coordinator/pacing.py` names the stages that may be due for a listing or a merge.

Every poll backs off (`base/backoff.py`), so a path may have become another run's between two polls. So `run.json` is
read again before an order is obeyed or a result accepted, and the lease's file is kept open.

Mail is read by polling, and a bell only hurries that. In a local run, whoever writes mail rings the reader
(`base/io/bell.py`). That makes a call's round trip milliseconds, with no second path for its data. On any site, a
coordinator that leaves rings the command that follows its run.
"""
