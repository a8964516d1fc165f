"""The master: offers agents' resources to frameworks, and follows their tasks."""

from evenhand.master.core.settings import MasterSettings
from evenhand.master.server import Master

__all__ = ["Master", "MasterSettings"]
