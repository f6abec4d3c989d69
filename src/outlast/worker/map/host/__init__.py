"""The process that loads a `map`'s function and calls it. It is all that a deadly row can kill."""
