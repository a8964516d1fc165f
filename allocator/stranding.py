"""Keeps a grant from leaving GPUs free without the CPUs and memory that a task would need beside them."""

from evenhand.allocator.records import Agent
from evenhand.allocator.vectors import CPU_SHIFT, GPU_SHIFT, LANE_MASK, MEM_SHIFT, Vector


def with_room_for_other_gpus(agent: Agent, need: Vector) -> Vector:
    """`need`, and for each GPU that it would leave free, half of a GPU's part of the agent's CPUs and memory.

    A resource of which the grant takes no more than that for its own GPUs is left out, since it makes nothing worse.
    """
    total, own = agent.total.vector, need >> GPU_SHIFT & LANE_MASK
    left, halves = (agent.free.vector >> GPU_SHIFT & LANE_MASK) - own, 2 * (total >> GPU_SHIFT & LANE_MASK)
    for shift in (CPU_SHIFT, MEM_SHIFT) if left > 0 else ():
        whole = total >> shift & LANE_MASK
        if (need >> shift & LANE_MASK) * halves > whole * own:
            need += whole * left // halves << shift
    return need
