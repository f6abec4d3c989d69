"""Slurm's adapter. Building commands and parsing replies are kept apart from running them."""
