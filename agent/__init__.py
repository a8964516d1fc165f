"""The agent: offers one machine to the master, and runs, watches and ends its tasks."""

from evenhand.agent.shell import Agent

__all__ = ["Agent"]
