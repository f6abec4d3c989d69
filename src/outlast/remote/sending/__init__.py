"""Bringing the project's copy on a login node up to date."""
