"""Replays a workload on the master's real core, in virtual time. docs/operators/simulation.md has the model."""
