"""Shards in the master: what is stored of them, the rounds that assign agents, and what members are told."""
