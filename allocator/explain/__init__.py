"""Answers that change nothing: why work waits, when it will start, and what a change would do."""
