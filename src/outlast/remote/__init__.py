"""Runs that live on a login node, and are driven from a laptop. `host` is the part that runs there."""
