"""Runs tasks on one node. It needs only the standard library of Python 3.9, so that it can be sent to a bare host.

`guardian` is the entry point, and `loop` the place to start reading. Each subpackage imports only those after it in
this list: `tools`, `health`, `runner`, `workers`, `attempts`, `launch`, `schedulers`, `node`, `staging`.
"""
