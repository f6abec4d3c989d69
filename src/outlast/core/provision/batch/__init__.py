"""Allocations: the jobs that a batch scheduler runs our agents in. Nothing here knows one particular scheduler."""
