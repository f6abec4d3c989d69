"""Reading YAML, and checking each key by itself. `grammar` lists every key."""
