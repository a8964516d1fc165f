"""Mesos' HTTP API, translated into the calls that gRPC makes. docs/reference/mesos-api.md says how far it goes."""
