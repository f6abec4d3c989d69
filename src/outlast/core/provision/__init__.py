"""Obtaining agents and giving them back: one for each fixed host, or with `batch` the jobs of a scheduler."""
