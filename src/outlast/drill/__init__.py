"""Fault drills: inject a fault into a real workload, and judge whether it was noticed and survived."""
