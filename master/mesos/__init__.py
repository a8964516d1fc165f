"""Mesos' HTTP API, translated into the calls that gRPC makes. docs/mesos.md says how far it goes."""
