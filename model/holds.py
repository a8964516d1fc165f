"""Room that is set aside on one agent for a task that waits. Amounts are thousandths, and times are Unix seconds."""

import enum
from dataclasses import dataclass

from evenhand.model.demand import Demand
from evenhand.model.fields import Amounts


class HoldCause(enum.Enum):
    LARGE_TASK = "large_task"  # smaller tasks kept taking the room as it came free
    GUARANTEE = "guarantee"  # its role is below its guarantee
    FAIR_SHARE = "fair_share"  # its role is below its fair share
    OTHER = "other"  # a cause that only a newer master knows


@dataclass(frozen=True, slots=True)
class HoldStatus:
    """A hold for one task of `demand`. `held` is what it has gathered so far, and it lapses at `until`.

    `evicting` counts the tasks that have been told to make way for it and have yet to end.
    """

    framework_id: str
    role: str
    demand: Demand
    agent_id: str
    cause: HoldCause
    held: Amounts
    since: float
    until: float
    evicting: int
    framework_name: str = ""
