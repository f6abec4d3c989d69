"""From the files that users write to stages and tasks.

Recipes are read by a small grammar over PyYAML's events, because loaders lose positions, spelling and duplicate keys.
"""
