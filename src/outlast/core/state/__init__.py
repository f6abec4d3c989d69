"""What the journal says: the run's records, and what each fact does to them.

No policy belongs here. A journal must replay to the same state after any threshold has changed.
"""
