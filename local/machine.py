"""Divides one machine between several agents, so that nothing is counted twice."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.agent.detect import mentioned_in
from evenhand.agent.gpus import MachineGpus
from evenhand.agent.gpus.offering import check_gpus_exist, declared_ids
from evenhand.model import AgentSpec, Ranges, Resources
from evenhand.model.errors import invalid
from evenhand.model.gpus import MAX_GPUS
from evenhand.model.resources import count_gpus, without_gpus

_DIVISIBLE = ("cpus", "mem", "disk")
# An agent detects whatever its text leaves out. Entries add up, so this ending mentions all but GPUs, adding nothing.
_NOTHING_MORE = "cpus:0;mem:0;disk:0;ports:[]"

# An agent's position, and the role that it reserves the ports for, if any.
_Claimant = tuple[int, str | None]


@dataclass(frozen=True, slots=True)
class Portion:
    """One agent's part of the machine. Unless it `states_gpus`, it offers as many as it is dealt."""

    resources: Resources
    gpu_devices: list[str]
    states_gpus: bool

    @property
    def text(self) -> str:
        stated = f"{self.resources};gpus:0" if self.states_gpus else without_gpus(self.resources)
        return f"{stated};{_NOTHING_MORE}"


def divide_machine(texts: Sequence[str], machine: Resources, gpus: MachineGpus) -> list[Portion]:
    """Each agent gets what its text says and an even part of the rest. Ports that several texts name are split."""
    asked = [AgentSpec("agent", Resources.parse(text)).resources for text in texts]
    named = [mentioned_in(text) for text in texts]
    ports = _divide_ports(asked, named, machine.ports)
    devices = _divide_gpus(asked, named, gpus)
    portions = []
    for index, resources in enumerate(asked):
        detected = {name: machine.scalars.get(name, 0) // len(texts) for name in _DIVISIBLE}
        detected["gpus"] = len(devices[index]) * 1000
        unnamed = Resources(scalars={name: amount for name, amount in detected.items() if name not in named[index]})
        own_ports = [_ports_for(role, spans) for (agent, role), spans in ports.items() if agent == index]
        total = sum(own_ports, _without_ports(resources) + unnamed)
        portions.append(Portion(total, devices[index], "gpus" in named[index]))
    return portions


def _divide_ports(asked: Sequence[Resources], named: Sequence[set[str]], detected: Ranges) -> dict[_Claimant, Ranges]:
    for resources in asked:
        detected -= resources.flattened().ports
    claims: dict[_Claimant, Ranges] = {}
    for index, resources in enumerate(asked):
        claims[index, None] = resources.ports if "ports" in named[index] else detected
        claims |= {(index, role): part.ports for role, part in resources.reserved.items()}
    granted = dict.fromkeys(claims, Ranges())
    for claimants, ports in _group_by_claimants(claims).items():
        for claimant, count in zip(claimants, _even_counts(ports.size, len(claimants)), strict=True):
            taken = ports.lowest(count)
            granted[claimant] |= taken
            ports -= taken
    return granted


def _group_by_claimants(claims: dict[_Claimant, Ranges]) -> dict[tuple[_Claimant, ...], Ranges]:
    groups: dict[tuple[_Claimant, ...], Ranges] = {}
    for claimant, wanted in claims.items():
        refined = {}
        for claimants, ports in groups.items():
            refined[claimants] = ports - wanted
            refined[(*claimants, claimant)] = ports & wanted
            wanted -= ports
        refined[(claimant,)] = wanted
        groups = {claimants: ports for claimants, ports in refined.items() if ports}
    return groups


def _divide_gpus(asked: Sequence[Resources], named: Sequence[set[str]], gpus: MachineGpus) -> list[list[str]]:
    total = sum(map(count_gpus, asked))
    if total > MAX_GPUS:
        raise invalid("gpus", f"the agents have {total} in all; the maximum on one machine is {MAX_GPUS}")
    check_gpus_exist("gpus", total, gpus)
    # A machine without GPUs may pretend, so that GPU scheduling can be tried on it.
    devices = [device.id for device in gpus.devices] if gpus.vendors else declared_ids(total)
    counts = [count_gpus(each) if "gpus" in names else None for each, names in zip(asked, named, strict=True)]
    return deal_gpus(counts, devices)


def deal_gpus(counts: Sequence[int | None], devices: Sequence[str]) -> list[list[str]]:
    """So many devices for each agent, while they last. Those with no count share what the others leave."""
    shares = iter(_even_counts(max(0, len(devices) - sum(filter(None, counts))), counts.count(None)))
    supply = iter(devices)
    return [list(itertools.islice(supply, next(shares) if count is None else count)) for count in counts]


def _even_counts(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _ports_for(role: str | None, ports: Ranges) -> Resources:
    resources = Resources(ranges={"ports": ports})
    return resources if role is None else Resources(reserved={role: resources})


def _without_ports(resources: Resources) -> Resources:
    ports = resources.flattened().ports
    for role in (None, *resources.reserved):
        resources -= _ports_for(role, ports)
    return resources
