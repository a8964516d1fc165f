"""Clusters without processes: workload simulation, scenario replay and simulated agents."""
