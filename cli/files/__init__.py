"""Readers of the files that operators write: roles and shards."""
