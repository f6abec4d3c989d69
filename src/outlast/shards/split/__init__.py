"""Finding a stage's input files, and where to cut them into shards."""
