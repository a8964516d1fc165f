"""The process around the scheduler: its gRPC service, its store and its connection to the master."""

from evenhand.frameworks.jobs.server.server import JobsServer

__all__ = ["JobsServer"]
