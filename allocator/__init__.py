"""Hierarchical Dominant Resource Fairness, as a library with no I/O."""

from evenhand.allocator.accepting import TaskRequest
from evenhand.allocator.allocator import Allocator
from evenhand.allocator.holds import Eviction, HoldBegan, HoldEnded, HoldOutcome
from evenhand.allocator.records import Allocation, Grant
from evenhand.allocator.reports import Usage

__all__ = [
    "Allocation",
    "Allocator",
    "Eviction",
    "Grant",
    "HoldBegan",
    "HoldEnded",
    "HoldOutcome",
    "TaskRequest",
    "Usage",
]
