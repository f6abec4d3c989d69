"""Agents and attempts while they run: what agents report, and what their silence means."""
