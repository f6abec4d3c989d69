"""A run's state and every decision about it. Nothing here reads a clock, a file or a process.

The one way in is `engine.Engine.handle`. Each subpackage imports only those after it in this list:
`views`, `provision`, `reconcile`, `execution`, `faults`, `scheduling`, `graph`, `state`.
"""
