"""Finds the machine's GPUs, and watches them.

`nvidia` and `amd` ask the drivers. `inventory` keeps each card's id from one look to the next and applies the agent's
`masks`. `offering` picks the agent's own devices, and `watch` does that again for as long as it runs.
"""

from evenhand.agent.gpus.devices import Device, MachineGpus, Vendor

__all__ = ["Device", "MachineGpus", "Vendor"]
