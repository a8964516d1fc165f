"""The framework SDK and the operator client. The values they take and return are in `evenhand.model`."""

from evenhand.client.config import default_dir, find_config, read_config, write_config
from evenhand.client.framework import Framework
from evenhand.client.operator import Operator, RolesUpdated
from evenhand.client.remedies import remedy_for
from evenhand.client.session import ConnectionChanged, Event
from evenhand.wire.config import ClientConfig

__all__ = [
    "ClientConfig",
    "ConnectionChanged",
    "Event",
    "Framework",
    "Operator",
    "RolesUpdated",
    "default_dir",
    "find_config",
    "read_config",
    "remedy_for",
    "write_config",
]
