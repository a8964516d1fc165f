"""Hierarchical Dominant Resource Fairness, as a library with no I/O."""

from evenhand.allocator.allocator import Allocator
from evenhand.allocator.explain.reports import Usage
from evenhand.allocator.policy.holds import Eviction, HoldBegan, HoldEnded, HoldOutcome
from evenhand.allocator.state.accepting import Booking, TaskRequest
from evenhand.allocator.state.records import Allocation, Grant

__all__ = [
    "Allocation",
    "Allocator",
    "Booking",
    "Eviction",
    "Grant",
    "HoldBegan",
    "HoldEnded",
    "HoldOutcome",
    "TaskRequest",
    "Usage",
]
