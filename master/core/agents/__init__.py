"""Agents in the master: how they join, time out and leave, how they are drained, and what they report."""
