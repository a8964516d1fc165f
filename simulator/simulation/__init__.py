"""Replays a workload on the master's real core, in virtual time. docs/simulate.md has the model."""
