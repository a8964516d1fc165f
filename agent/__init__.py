"""The agent: offers one machine to the master, and runs, watches and ends its tasks."""

from evenhand.agent.shell import DEFAULT_KEEP_SANDBOXES_SECONDS as DEFAULT_KEEP_SANDBOXES_SECONDS
from evenhand.agent.shell import DEFAULT_MAX_LOG_BYTES as DEFAULT_MAX_LOG_BYTES
from evenhand.agent.shell import Agent

__all__ = ["Agent"]
