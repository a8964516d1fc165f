"""Random agents, demand and policies, from few enough values that they often collide."""

import random

from evenhand.model import AgentSpec, Constraint, Demand, Resources, RolePolicy

ROLES = ("a", "a/x", "a/y", "a/x/p", "b", "b/x", "*")
MINIMUMS = (
    [{"cpus": 10, "mem": 32_000}],
    [{"cpus": 10}, {"mem": 32_000}],
    [],
    [{"cpus": 2000}, {"fpga": 1000}],
    [{"cpus": 1000, "ports": 2000}],
)
_FEATURES = ("reservations", "members", "limits", "guarantees", "classic", "shapes", "constraints", "minimums", "rare")
_CONSTRAINTS = ("rack", "!rack", "rack=r1", "rack!=r1", "rack=r1,r2", "id=n0", "hostname~n[12]", "id!~n[01]")


class RandomInputs(random.Random):
    """Each run leaves some features out, since the allocator takes other paths without them."""

    def __init__(self, seed):
        super().__init__(seed)
        self.features = {each for each in _FEATURES if self.random() < 0.65}
        self.roles = self.sample(ROLES, self.randint(2, len(ROLES)))

    def sometimes(self, feature, chance):
        return feature in self.features and self.random() < chance

    def some(self, values, most):
        values = list(values)
        return self.sample(values, self.randint(0, min(most, len(values))))

    def agent(self, name):
        parts = [f"cpus:{self.choice((0, 1, 2, 4, 4, 8))}", f"mem:{self.choice((16, 128, 256, 512))}"]
        parts += [each for each in ("gpus:2", "fpga:2") if self.sometimes("rare", 0.2)]
        parts += [each for each in ("ports:[1-4]", "zones:{u,v}") if self.sometimes("members", 0.5)]
        if self.sometimes("reservations", 0.35):
            for index, role in enumerate(self.sample(ROLES[:-1], self.randint(1, 2))):
                parts += [f"cpus({role}):{self.choice((1, 2))}", f"mem({role}):{self.choice((0, 64, 128))}"]
                parts += [f"ports({role}):[{5 + index}]"] if self.sometimes("members", 0.5) else []
        attributes = {"rack": self.choice(("r1", "r2", "r3"))} if self.random() < 0.7 else {}
        return AgentSpec(name, Resources.parse(";".join(parts)), attributes=attributes)

    def shape(self):
        parts = [self.choice(("cpus:1", "cpus:1;mem:64", "cpus:2;mem:128", "cpus:0.5;mem:32", "mem:128", "cpus:4"))]
        parts += [each for each in ("gpus:1", "fpga:1") if self.sometimes("rare", 0.1)]
        parts += [each for each in ("ports:[2]", "ports:[5]", "zones:{u}") if self.sometimes("members", 0.07)]
        return Resources.parse(";".join(parts))

    def demand(self, name):
        constraints = [Constraint.parse(self.choice(_CONSTRAINTS)) for _ in "12" if self.sometimes("constraints", 0.25)]
        if "shapes" not in self.features or self.sometimes("classic", 0.2):
            return Demand(name, constraints=constraints)
        ports = self.randint(1, 2) if self.sometimes("members", 0.2) else 0
        return Demand(name, self.shape(), self.choice((None, 0, 1, 1, 1, 2, 5)), ports, constraints)

    def minimum(self):
        return self.choice(MINIMUMS) if self.sometimes("minimums", 0.4) else None

    def policy(self):
        guarantee = self._amounts((1, 2, 3, 6)) if self.sometimes("guarantees", 0.5) else {}
        limit = self._amounts((0, 1, 2, 4, 6, 8)) if self.sometimes("limits", 0.5) else {}
        return RolePolicy(self.choice((0.5, 1, 1, 2, 3)), guarantee, limit)

    def _amounts(self, sizes):
        units = {"cpus": 1000, "mem": 64_000} | ({"fpga": 1000} if self.sometimes("rare", 0.3) else {})
        return {name: unit * self.choice(sizes) for name, unit in units.items() if self.random() < 0.7}
