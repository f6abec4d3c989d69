"""A `map`'s rows from and to Arrow's types."""
