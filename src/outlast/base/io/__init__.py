"""Files on a filesystem that may fail or lag, and the checksummed lines that they hold."""
