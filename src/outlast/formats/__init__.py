"""Rows and text in and out of users' files, for tables and shards alike. It travels with the agent.

One reader of rows serves tables and shards (`formats/text/rows.py`, `formats/text/sheets.py`), so a file means the
same to both.

An object is read as a file is (`formats/urls.py`), with a number for its version in place of a time of change. So
splitting, staleness and the checks for a changed input have one path.
"""
