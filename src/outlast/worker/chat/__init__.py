"""A `map`'s `chat`: one request to an OpenAI-style server for each row."""
