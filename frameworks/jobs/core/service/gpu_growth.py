"""The GPUs that a task needs beside those of the one that it replaces. A part cannot grow across devices."""

from collections import Counter
from dataclasses import dataclass, field

from evenhand.frameworks.jobs.core.records import Attempt
from evenhand.model import GpuName, Offer
from evenhand.model.demand import MAX_AVOIDED_GPUS
from evenhand.model.gpus import WHOLE_GPU, GpuParts

# After an offer that was of no use and told nothing new, which would come straight back.
_PAUSE_SECONDS = 1.0


@dataclass(slots=True)
class OwnDevice:
    """The search for more of the device that an old task has a part of.

    Demand can only rule devices out, and only offers tell which others there are. So each is ruled out once offered.
    """

    others: list[GpuName] = field(default_factory=list)
    paused_until: float = 0.0

    def note_useless(self, offer: Offer, old: Attempt, now: float) -> None:
        offered = (GpuName(offer.agent_id, gpu_id) for gpu_id in offer.gpus if gpu_id not in old.gpus)
        new = [each for each in offered if each not in self.others][: MAX_AVOIDED_GPUS - len(self.others)]
        self.others += new
        if not new:
            self.paused_until = now + _PAUSE_SECONDS


def outgrows_part(old: Attempt, thousandths: int) -> bool:
    return 0 < old.size.get("gpus", 0) < min(thousandths, WHOLE_GPU)


def holds(thousandths: int, *pooled: GpuParts) -> bool:
    """Whether one task of that size fits on them all together."""
    amounts = sum(map(Counter, pooled), Counter[str]()).values()
    piece = min(thousandths, WHOLE_GPU)
    return sum(piece for amount in amounts if amount >= piece) >= thousandths
