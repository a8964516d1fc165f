"""Random weighted trees on one pooled machine, as scenarios. Every task is 1% of the cluster."""

import math
from fractions import Fraction

NAMES = ("cpus", "mem", "disk")


def random_tree(random):
    """Weights by role, and by leaf role its shape and how many tasks it wants (None for no end)."""
    weights, leaves = {}, {}

    def grow(parent, depth):
        for letter in "abc"[: random.randint(2, 3)]:
            role = f"{parent}/{letter}".removeprefix("/")
            weights[role] = random.choice((1, 1, 2, 3))
            if depth < 3 and random.random() < (0.7 if depth == 1 else 0.3):
                grow(role, depth + 1)
            else:
                leaves[role] = (random_shape(random), random.randint(1, 90) if random.random() < 0.35 else None)

    grow("", 1)
    return weights, leaves


def random_shape(random):
    return {name: random.choice((0, 0, 1, 5, 10)) for name in NAMES} | {random.choice(NAMES): 10}


def entitlement(role, weights):
    if not role:
        return Fraction(1)
    parent = role.rpartition("/")[0]
    siblings = sum(weight for name, weight in weights.items() if name.rpartition("/")[0] == parent)
    return entitlement(parent, weights) * weights[role] / siblings


def floors(weights, leaves):
    """Within two tasks of the entitlement or of the whole demand."""
    due = {role: min(int(entitlement(role, weights) * 100), tasks or math.inf) for role, (_, tasks) in leaves.items()}
    return {role: tasks - 2 for role, tasks in due.items() if tasks > 2}


def setup_steps(weights, leaves):
    steps = [{"op": "set_weight", "role": role, "weight": weight} for role, weight in weights.items() if weight != 1]
    steps.append({"op": "add_agent", "agent": "pool", "resources": dict.fromkeys(NAMES, 1000)})
    return steps + joining_steps(leaves)


def joining_steps(leaves):
    steps = []
    for role, (shape, tasks) in leaves.items():
        steps.append({"op": "add_framework", "framework": role, "roles": [role]})
        steps.append({"op": "request", "framework": role, "role": role, "resources": shape, "tasks": tasks})
    return steps
