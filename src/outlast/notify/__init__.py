"""Sending a run's notices, from a process of its own."""
