"""Finds a task its resources in the room of one that it replaces, and the rest in offers."""

from evenhand.allocator.bundles import Bundle, Codec, as_ports
from evenhand.allocator.records import Allocation
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.ranges import Ranges
from evenhand.model.resources import MAX_PORT, Resources


def draw_replacement(
    codec: Codec, room: Allocation, offered: Bundle, resources: Resources, ports: int, old_ports: Ranges
) -> tuple[Bundle, Bundle] | EvenhandError:
    """What the task takes of the room, and what of `offered`."""
    held, spare, lineage = room.resources.flattened(), codec.unpack(offered).flattened(), room.client.role.lineage
    picked = _pick_ports(ports, resources.ports, old_ports, held.ports, spare.ports)
    needed = resources + as_ports(picked)
    growth = needed - held
    kept, grown = codec.need(needed - growth, 0), codec.need(growth, 0)
    if picked.size == ports and kept is not None and grown is not None:
        of_room, of_offers = codec.draw(room.bundle, kept, lineage), codec.draw(offered, grown, lineage)
        if of_room is not None and of_offers is not None:
            return of_room, of_offers
    wanted = f"{resources} and {ports} more ports" if ports else str(resources)
    message = f"needs {wanted:.200}, but the task that it replaces holds {held!s:.200}"
    return EvenhandError(
        ErrorCode.DOES_NOT_FIT, f"{message}, and the offers {str(spare) or 'nothing':.200}", "resources"
    )


def _pick_ports(count: int, named: Ranges, old: Ranges, held: Ranges, spare: Ranges) -> Ranges:
    """A task's ports are numbered from the lowest, so further ones above the old leave $PORT0 as it was."""
    above = spare - Ranges([(0, old.spans[-1][1] if old else MAX_PORT)])
    picked = Ranges()
    for source in (old & held, held, above, spare):
        picked |= (source - named - picked).lowest(count - picked.size)
    return picked
