"""What a framework's loop receives."""

from dataclasses import dataclass

from evenhand.model import DrainNotice, Offer, Rescinded, ShardChanged, TaskUpdate, Waiting


@dataclass(frozen=True, slots=True)
class ConnectionChanged:
    """The stream to the master was lost, or is back. The SDK reconnects by itself."""

    connected: bool


Event = Offer | Rescinded | TaskUpdate | DrainNotice | ShardChanged | Waiting | ConnectionChanged
