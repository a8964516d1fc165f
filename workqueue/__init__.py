"""A queue of keys in which fresh work overtakes resync work."""

from evenhand.workqueue.queue import Lane, WorkQueue

__all__ = ["Lane", "WorkQueue"]
