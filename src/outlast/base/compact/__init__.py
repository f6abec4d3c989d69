"""Containers that hold millions of tasks in a few bytes each."""
