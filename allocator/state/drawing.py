"""Which ports and devices a task gets if it names its parts, replaces another or runs already."""

from evenhand.allocator.resources import devices
from evenhand.allocator.resources.bundles import EMPTY, Bundle, Codec, Need, as_ports, with_devices_from
from evenhand.allocator.resources.vectors import gpus_in
from evenhand.allocator.state.records import Agent, Allocation
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.gpus import GpuParts
from evenhand.model.ranges import Ranges
from evenhand.model.resources import MAX_PORT, Resources


def adopted(codec: Codec, agent: Agent, resources: Resources, gpus: GpuParts, own: Bundle) -> Bundle:
    """What a task that runs already takes of the agent, on which it has `own` now."""
    available, bundle = agent.free + agent.kept + agent.set_aside + own, codec.pack(resources)
    if bundle and gpus:
        named = agent.devices_of(gpus)
        bundle = bundle.within(0) + agent.total.within(named).gpus_alone() if named else None
    elif bundle and gpus_in(bundle.total):
        sources = (own, available.without(agent.disabled), available)
        bundle = next(filter(None, (with_devices_from(source, bundle) for source in sources)), None)
    if bundle is None or not bundle.total or not available.contains(bundle):
        on_gpus = f" on GPU {', '.join(gpus):.200}" if gpus else ""
        message = f"{resources!s:.200}{on_gpus} is not free on {agent.spec.id}"
        raise EvenhandError(ErrorCode.DOES_NOT_FIT, message, "resources")
    return bundle


def fit_for(agent: Agent, bundle: Bundle, resources: Resources) -> Bundle:
    """Without the GPUs that a task of that size cannot have."""
    return bundle.without(agent.unfit_for(resources.scalars.get("gpus", 0)) | agent.disabled)


def draw_exactly(codec: Codec, source: Bundle, resources: Resources) -> Bundle | None:
    named = codec.pack(resources)
    drawn = named and with_devices_from(source, named)
    return drawn if drawn and drawn.total and source.contains(drawn) else None


def draw_replacement(
    codec: Codec,
    old: Allocation,
    offered: Bundle,
    resources: Resources,
    ports: int,
    old_ports: Ranges,
    old_gpus: GpuParts,
) -> tuple[Bundle, Bundle] | EvenhandError:
    """What the task takes of the old one's resources, and what of `offered`."""
    held, spare, lineage = old.resources.flattened(), codec.unpack(offered).flattened(), old.client.role.lineage
    picked = _pick_ports(ports, resources.ports, old_ports, held.ports, spare.ports)
    needed = resources + as_ports(picked)
    growth = needed - held
    kept, grown, whole = codec.need(needed - growth, 0), codec.need(growth, 0), codec.need(needed, 0)
    if picked.size == ports and kept and grown and whole:
        of_old = codec.draw(old.bundle, kept.beside_gpus or kept, lineage)
        of_offers = codec.draw(offered, grown.beside_gpus or grown, lineage)
        gpus = _pick_gpus(old, offered, whole, old_gpus, resources) if whole.gpus else (EMPTY, EMPTY)
        if of_old and of_offers and gpus:
            return of_old + gpus[0], of_offers + gpus[1]
    wanted = f"{resources} and {ports} more ports" if ports else str(resources)
    message = f"needs {wanted:.200}, but the task that it replaces holds {held!s:.200}"
    return EvenhandError(
        ErrorCode.DOES_NOT_FIT, f"{message}, and the offers {str(spare) or 'nothing':.200}", "resources"
    )


def _pick_gpus(
    old: Allocation, offered: Bundle, need: Need, old_gpus: GpuParts, resources: Resources
) -> tuple[Bundle, Bundle] | None:
    """Of the old one's and of the offered. The devices of the task that it replaces come first."""
    held, both = (fit_for(old.agent, each, resources).all_devices for each in (old.bundle, old.bundle + offered))
    own = held & old.agent.mask_of(old_gpus.keys())
    picked, pieces = 0, need.gpus // need.gpu_piece
    for source in (own, held, both & devices.in_use(held), both):
        more = devices.take(source & ~devices.in_use(picked), need.gpu_piece, pieces)
        picked, pieces = picked + more, pieces - devices.places_for(more, need.gpu_piece)
    kept = devices.least_of(picked, held)
    return None if pieces else (old.bundle.within(kept).gpus_alone(), offered.within(picked - kept).gpus_alone())


def _pick_ports(count: int, named: Ranges, kept: Ranges, held: Ranges, spare: Ranges) -> Ranges:
    """A task's ports are numbered from the lowest, so further ones above the old leave $PORT0 as it was."""
    above = spare - Ranges([(0, kept.spans[-1][1] if kept else MAX_PORT)])
    picked = Ranges()
    for source in (kept & held, held, above, spare):
        picked |= (source - named - picked).lowest(count - picked.size)
    return picked
