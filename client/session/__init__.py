"""A framework's side of the protocol, as a state machine that does no I/O. `Framework` and the simulation drive it."""

from evenhand.client.session.inbox import ConnectionChanged, Event
from evenhand.client.session.outbox import TrackedCall
from evenhand.client.session.session import Session
from evenhand.client.session.subscription import RoleCall

__all__ = ["ConnectionChanged", "Event", "RoleCall", "Session", "TrackedCall"]
