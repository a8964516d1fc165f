"""Turns offers into tasks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evenhand.allocator.bundles import EMPTY, Bundle
from evenhand.allocator.filters import DEFAULT_REFUSE_SECONDS, filter_end
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.records import Allocation, Client, Entry, Grant
from evenhand.allocator.replacing import draw_replacement
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.ranges import Ranges
from evenhand.model.resources import NOTHING, Resources


@dataclass(slots=True)
class TaskRequest:
    """What one task takes of the offers.

    Without `resources` it takes the shape of its demand entry, which is the one named or else one that the offers
    serve. Reserved resources are used first, unless `exact` says that `resources` names the very parts to take.
    """

    resources: Resources = NOTHING
    ports: int = 0
    demand_id: str = ""
    exact: bool = False


def accept(
    ledger: Ledger, grants: Sequence[Grant], tasks: Sequence[TaskRequest], now: float, refuse_seconds: float | None
) -> list[Allocation | EvenhandError]:
    client, agent = grants[0].client, grants[0].agent
    left, units = _pooled(grants)
    _check_sizes_are_known(client, tasks, units)
    served = list(units)
    results: list[Allocation | EvenhandError] = []
    for task in tasks:
        serving = _entry_of(task, client, units, served)
        drawn = _draw(ledger, left, client, task, serving)
        if isinstance(drawn, EvenhandError):
            results.append(drawn)
            continue
        left -= drawn
        results.append(allocation := ledger.start_task(client, agent, drawn, grants[0].preemptible, now))
        allocation.offer_serial = grants[-1].serial
        if serving is not None:
            ledger.demand.count_launch(serving)
            if units.get(serving, 0) > 1:
                units[serving] -= 1
            else:
                units.pop(serving, None)
    _close(ledger, grants, left, now, refuse_seconds, is_empty=not tasks)
    return results


def replace(
    ledger: Ledger,
    room: Allocation,
    old_ports: Ranges,
    grants: Sequence[Grant],
    task: TaskRequest,
    now: float,
    refuse_seconds: float | None,
) -> Resources | EvenhandError:
    left, units = _pooled(grants)
    drawn = draw_replacement(ledger.codec, room, left, task.resources, task.ports, old_ports)
    if isinstance(drawn, EvenhandError):
        _close(ledger, grants, left, now, refuse_seconds)
        return drawn
    kept, growth = drawn
    ledger.grow_task(room, growth)
    if grants and (serving := _entry_of(task, room.client, units, list(units))) is not None:
        ledger.demand.count_launch(serving)
    _close(ledger, grants, left - growth, now, refuse_seconds)
    return ledger.codec.unpack(kept + growth)


def _pooled(grants: Sequence[Grant]) -> tuple[Bundle, dict[Entry, int]]:
    pooled = EMPTY
    units: dict[Entry, int] = {}
    for grant in grants:
        pooled += grant.bundle
        for entry, count in grant.units.items():
            units[entry] = units.get(entry, 0) + count
    return pooled, units


def _close(
    ledger: Ledger,
    grants: Sequence[Grant],
    left: Bundle,
    now: float,
    refuse_seconds: float | None,
    *,
    is_empty: bool = False,
) -> None:
    """Ends the offers and returns what is left of them. An empty answer is filtered like a decline."""
    for grant in grants:
        if grant is grant.client.offer_from_hold and not left.contains(grant.bundle):
            grant.client.penalty_seconds, grant.client.no_holds_until = 0.0, -math.inf
        ledger.close_offer(grant)
    if left.total:
        ledger.give_back(grants[0].client, grants[0].agent, left, grants[0].preemptible)
        for grant in grants:
            if refuse_seconds or (refuse_seconds is None and is_empty):
                ledger.demand.refuse(grant, left, filter_end(now, refuse_seconds or DEFAULT_REFUSE_SECONDS))
            elif refuse_seconds is None and grant.classic:
                ledger.demand.refuse_amounts(grant, left, filter_end(now, DEFAULT_REFUSE_SECONDS))


def _check_sizes_are_known(client: Client, tasks: Sequence[TaskRequest], units: dict[Entry, int]) -> None:
    for index, task in enumerate(tasks):
        if task.resources.scalars or task.exact:
            continue
        field = f"tasks[{index}].resources"
        if task.resources:
            raise invalid(field, "must hold an amount of something, such as cpus")
        if task.demand_id:
            entry = _named_entry(task.demand_id, client, units)
            if entry is None or entry.want.shape is None:
                raise invalid(field, f"is empty, and there is no shaped entry {quoted(task.demand_id)} to fill it")
        elif not units:
            raise invalid(field, "is empty, and the offers have no shape to fill it")


def _named_entry(demand_id: str, client: Client, served: Iterable[Entry]) -> Entry | None:
    return client.entries_by_id.get(demand_id) or next(
        (entry for entry in served if entry.demand and entry.demand.id == demand_id), None
    )


def _entry_of(task: TaskRequest, client: Client, units: dict[Entry, int], served: list[Entry]) -> Entry | None:
    """The entry that a task counts against: the one it names, one of its shape with units left, or the first."""
    if task.demand_id:
        return _named_entry(task.demand_id, client, served)
    if len(units) > 1 and task.resources:
        for entry in units:
            if entry.want.shape == task.resources:
                return entry
    return next(iter(units or served), None)


def _draw(
    ledger: Ledger, left: Bundle, client: Client, task: TaskRequest, entry: Entry | None
) -> Bundle | EvenhandError:
    codec = ledger.codec
    resources, ports = task.resources, task.ports
    if task.exact:
        named = codec.pack(resources)
        drawn = named if named is not None and named.total and left.contains(named) else None
    else:
        if not resources and entry is not None and entry.want.shape is not None:
            resources, ports = entry.want.shape, ports or entry.want.ports
        need = codec.need(resources, ports) if resources else None
        drawn = None if need is None else codec.draw(left, need, client.role.lineage)
    if drawn is not None:
        return drawn
    wanted = f"{resources} and {ports} more ports" if ports else str(resources)
    remaining = str(codec.unpack(left).flattened()) or "nothing"
    return EvenhandError(ErrorCode.DOES_NOT_FIT, f"needs {wanted:.200}, but {remaining:.200} is left", "resources")
