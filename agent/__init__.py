"""The agent: offers one machine to the master, and runs, watches and ends its tasks.

`Agent` wires the parts together. `connection` talks to the master, `core` decides, `effects` carries its decisions out,
`runtime` starts a `supervisor` for each task under the limits of `isolation`, `storage` keeps the work dir, and
`gpus` finds and watches the devices.
"""

from evenhand.agent.agent import Agent

__all__ = ["Agent"]
