"""What happens in the demo, and the shares that are due, worked out without the allocator."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from evenhand.model import Resources
from evenhand.model.roles import is_within, parent_role

AGENTS = 3
CPUS_PER_AGENT = 8
CPUS = AGENTS * CPUS_PER_AGENT
AGENT_RESOURCES = f"cpus:{CPUS_PER_AGENT};mem:8Gi;gpus:0"
TASK_SIZE = Resources.of(cpus=1, mem=256)
WEIGHTS = {"eng": 2, "eng/batch": 1, "eng/web": 3, "research": 1}
# Tasks end and start all the time, so a role may be one away from its due.
TOLERANCE_CPUS = 1


@dataclass(frozen=True, slots=True)
class Act:
    """One step of the demo. `busy` names the roles whose framework wants all it can get. `limits` are in CPUs."""

    caption: str
    busy: tuple[str, ...]
    limits: Mapping[str, int] = field(default_factory=dict)


ACTS = (
    Act("A framework in eng/batch is alone, so it may use the whole cluster.", ("eng/batch",)),
    Act("One in research joins. As tasks end, eng and research settle at 2:1.", ("eng/batch", "research")),
    Act("One in eng/web joins. eng's part splits 3:1; research keeps its own.", ("eng/batch", "research", "eng/web")),
    Act(
        "The operator limits eng to 8 CPUs. Nothing is killed; research gains.",
        ("eng/batch", "research", "eng/web"),
        {"eng": 8},
    ),
)


def cpus_due(act: Act) -> dict[str, Fraction]:
    """Each role's due: busy siblings split their parent's CPUs by weight, and share what a limit cuts off."""
    due = dict.fromkeys(WEIGHTS, Fraction(0))
    for parent in ("", *WEIGHTS):
        left = due.get(parent, Fraction(CPUS))
        children = [role for role in WEIGHTS if parent_role(role) == parent and _is_busy(act, role)]
        # The limits that bind first come first, so that the others share what they leave.
        children.sort(key=lambda role: Fraction(act.limits.get(role, CPUS), WEIGHTS[role]))
        for index, role in enumerate(children):
            by_weight = left * WEIGHTS[role] / sum(WEIGHTS[rest] for rest in children[index:])
            due[role] = min(by_weight, Fraction(act.limits.get(role, CPUS)))
            left -= due[role]
    return due


def faults(act: Act, held: Mapping[str, float]) -> list[str]:
    """What is wrong with these holdings, in CPUs by role."""
    found = []
    for role, due in cpus_due(act).items():
        if held[role] > act.limits.get(role, CPUS):
            found.append(f"{role} holds {held[role]:g} CPUs, over its limit of {act.limits.get(role, CPUS)}")
        elif abs(held[role] - due) > TOLERANCE_CPUS:
            found.append(f"{role} holds {held[role]:g} CPUs where {float(due):g} are due")
    return found


def _is_busy(act: Act, role: str) -> bool:
    return any(is_within(busy, role) for busy in act.busy)
