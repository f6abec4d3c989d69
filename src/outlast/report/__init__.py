"""A run shown to people and to programs: terminal, JSON, JUnit, CSV and HTML."""
