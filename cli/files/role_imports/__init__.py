"""Readers of the files in which other schedulers keep quota and weights."""
