"""The framework SDK and the operator client. The values they take and return are in `evenhand.model`."""

from evenhand.client.config import ClientConfig, default_dir, read_config, write_config
from evenhand.client.events import ConnectionChanged, Event
from evenhand.client.framework import Framework
from evenhand.client.operator import Operator, RolesUpdated

__all__ = [
    "ClientConfig",
    "ConnectionChanged",
    "Event",
    "Framework",
    "Operator",
    "RolesUpdated",
    "default_dir",
    "read_config",
    "write_config",
]
