"""A file for each command: `run` does its work, and `summary` puts its result in words."""
