"""A comparison of simulated runs, as people read it."""
