"""The agent: offers one machine to the master, and runs, watches and ends its tasks."""

from evenhand.agent.shell import DEFAULT_KEEP_SANDBOXES_SECONDS, DEFAULT_MAX_LOG_BYTES, Agent

__all__ = ["DEFAULT_KEEP_SANDBOXES_SECONDS", "DEFAULT_MAX_LOG_BYTES", "Agent"]
