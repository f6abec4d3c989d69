"""Turning Python calls and their results into bytes, and into digests that another process would get too."""
