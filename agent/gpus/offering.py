"""Which of the machine's GPUs an agent offers, and the spec that says so."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from evenhand.agent.gpus.devices import Device, MachineGpus
from evenhand.agent.gpus.masks import mask_entries
from evenhand.model import AgentSpec, Gpu, Resources
from evenhand.model.agents import MAX_ATTRIBUTES, common_attributes
from evenhand.model.errors import invalid, quoted
from evenhand.model.gpus import WHOLE_GPU
from evenhand.model.resources import count_gpus, without_gpus


def check_device_ids(ids: Sequence[str]) -> None:
    for device in ids:
        if not isinstance(device, str) or not device or "," in device or not device.isprintable():
            raise invalid("gpu_devices", f"{quoted(device)} is not a device id, such as '0'")
    if len(set(ids)) < len(ids):
        raise invalid("gpu_devices", "lists a device twice")


def check_gpus_exist(field: str, count: int, machine: MachineGpus) -> None:
    """Refuses more GPUs than can be used, unless a failing driver may be why.

    Only a machine without GPUs may pretend: on any other, a made-up number may name a hidden device.
    """
    ids = [device.id for device in _own_devices(machine)]
    if count > len(ids) and (ids or machine.vendors) and not machine.failure:
        visible = f"only {len(ids)} ({','.join(ids)})" if ids else "none"
        cause = f"{count} stated in all, but {visible} of this machine's GPUs can be used"
        raise invalid(field, f"{cause}: state fewer, or check CUDA_VISIBLE_DEVICES, or for AMD, ROCR_ and HIP_")


def declared_ids(count: int, held: Collection[str] = ()) -> list[str]:
    """Ids for GPUs that the machine does not have. Those that running tasks hold stay among them."""
    named = mask_entries("CUDA_VISIBLE_DEVICES") or []
    ids = named[:count] if len(named) >= count else [*map(str, range(count))]
    return _making_room(ids, count, held, [each for each in sorted(held) if each not in ids])[:count]


def choose_devices(machine: MachineGpus, count: int | None, held: Collection[str], *, is_start: bool) -> list[Device]:
    """The agent's devices: the first `count`, if it states one, and those that its tasks hold.

    At the start, a held device is left out if the agent's own settings leave it out, for the caller to refuse.
    """
    devices = {device.id: device for device in _own_devices(machine)[:count]}
    if not machine.vendors:
        return [*devices.values()] or [Device(Gpu(each)) for each in declared_ids(count or 0, held)]
    left_out = {device.id for device in machine.devices} if is_start else set()
    kept = [each for each in sorted(held) if each not in devices and each not in left_out]
    ids = _making_room([*devices], count, held, kept)
    cause = machine.failure or "it is no longer among the agent's GPUs, and goes when its tasks have ended"
    chosen = [devices.get(each) or Device(Gpu(each), lost=cause) for each in ids]
    in_use = "a task holds its whole card"
    return [replace(each, lost=in_use) if each.card in held and not each.lost else each for each in chosen]


def spec_with(stated: AgentSpec, devices: Sequence[Device]) -> AgentSpec:
    """The agent with just these GPUs, and the attributes on which they all agree."""
    gpus = [device.gpu for device in devices]
    attributes = dict(stated.attributes)
    for name, value in common_attributes(gpus).items():
        if len(attributes) < MAX_ATTRIBUTES:
            attributes.setdefault(name, value)
    # If there are fewer than were stated, reservations are served first.
    left, reserved = len(gpus), {}
    for role, part in stated.resources.reserved.items():
        count = min(count_gpus(part), left)
        reserved[role], left = Resources(scalars={"gpus": count * WHOLE_GPU}), left - count
    resources = without_gpus(stated.resources) + Resources(scalars={"gpus": left * WHOLE_GPU}, reserved=reserved)
    return replace(stated, resources=resources, attributes=attributes, gpus=gpus)


def _own_devices(machine: MachineGpus) -> list[Device]:
    if machine.share is None:
        return list(machine.devices)
    found = {device.id: device for device in machine.devices}
    return [found.get(each) or Device(Gpu(each), lost=machine.failure) for each in machine.share]


def _making_room(ids: list[str], count: int | None, held: Collection[str], added: list[str]) -> list[str]:
    """The ids and the `added`, without as many of the last idle ones as would make them more than `count`."""
    surplus = 0 if count is None else len(ids) + len(added) - count
    dropped = [each for each in reversed(ids) if each not in held][: max(surplus, 0)]
    return [each for each in ids if each not in dropped] + added
