"""Runs tasks on one node. Standard library and Python 3.9 only, so that it can be sent to a bare host."""
