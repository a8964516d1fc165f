"""The Prometheus metrics. docs/reference/metrics.md lists them."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from evenhand.allocator import HoldOutcome
from evenhand.master.core.events.stats import Histogram
from evenhand.master.engine import Engine
from evenhand.master.web.claims import Amounts, Claims
from evenhand.master.web.steps import Work
from evenhand.model.amounts import SCALAR_NAMES
from evenhand.model.holds import HoldCause
from evenhand.model.roles import RolePolicy
from evenhand.model.shards import ShardStatus
from evenhand.model.status import AgentState, GpuState, RoleStatus
from evenhand.model.tasks import TaskState
from evenhand.v1 import operator_pb2 as pb
from evenhand.workqueue import Lane

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_ROLES = 500
MOST_RESOURCES = 8
MOST_OWNERS = 100

_Kind = type[GaugeMetricFamily | CounterMetricFamily]
_Samples = Iterator[tuple[list[str], float]]

_SAMPLES_PER_STEP = 100
# With how many of it make one of the master's own.
_UNITS = {"cpus": ("cores", 1), "mem": ("bytes", 2**20), "disk": ("bytes", 2**20)}
_ROLE_FIGURES: dict[str, tuple[str, Callable[[RoleStatus], float]]] = {
    "share_ratio": ("The largest fraction of any resource that the role holds.", lambda role: role.share),
    "entitlement_ratio": ("The share that the weights of the active roles give it.", lambda role: role.entitlement),
    "weight": ("Its weight among its siblings.", lambda role: role.policy.weight),
    "scaled_weight": ("Its weight as its usage scales it.", lambda role: role.scaled_weight),
    "usage_ratio": ("Its share, averaged over the past with the master's half-life.", lambda role: role.usage),
    "waiting_tasks": ("Tasks that its open demand is for.", lambda role: role.waiting_tasks),
}
_ROLE_USE: dict[str, tuple[str, Callable[[RoleStatus], Mapping[str, int]]]] = {
    "used": ("What the role's tasks hold.", lambda role: role.used),
    "offered": ("What is on offer to the role.", lambda role: role.offered),
    "waiting": ("The sum of the role's open demand that has a count.", lambda role: role.waiting),
}
_ROLE_QUOTA: dict[str, tuple[str, Callable[[RoleStatus], Mapping[str, int]]]] = {
    "guarantee": ("What is kept for the role.", lambda role: role.policy.guarantee),
    "limit": ("The most that the role may hold. Absent if unlimited.", lambda role: role.policy.limit),
    "member_limit": ("The most that each owner in it may hold. Absent if none.", lambda role: role.policy.member_limit),
}
_ROLE_TIMES: dict[str, tuple[str, Callable[[RolePolicy], float]]] = {
    "default": ("The time limit of tasks that have none.", lambda policy: policy.default_time_limit_seconds),
    "max": ("The longest time limit of any task.", lambda policy: policy.max_time_limit_seconds),
}
_ROLE_CLAIMS: dict[str, tuple[str, Callable[[Amounts], Mapping[str, int]]]] = {
    "held": ("What holds have gathered for the role. Absent if none.", lambda amounts: amounts.held),
    "preemptible": ("What the role's preemptible tasks hold. Absent if none.", lambda amounts: amounts.preemptible),
}
_SHARD_FIGURES: dict[str, tuple[str, Callable[[ShardStatus], int]]] = {
    "agents": ("Agents in the shard.", lambda shard: len(shard.agents)),
    "shortfall_agents": ("How many more its minimum asks for.", lambda shard: shard.shortfall),
    "version": ("Rises whenever its agents change.", lambda shard: shard.version),
}


@dataclass(frozen=True)
class ClusterCollector(Collector):
    engine: Engine
    cluster: pb.GetClusterResponse
    roles: Iterable[RoleStatus]
    agents_by_state: Mapping[str, int]
    gpus_by_state: Counter[GpuState]
    claims: Claims

    def collect(self) -> Iterator[Metric]:
        """A family with many samples comes in several pieces, so that making each is a short step."""
        roles = list(self.roles)
        names = {*self.cluster.total}
        for role in roles:
            if role.configured:
                names |= role.policy.resource_names
        resources = sorted(names, key=lambda name: (name not in SCALAR_NAMES, name not in self.cluster.total, name))
        shown = heapq.nsmallest(MOST_ROLES, roles, key=lambda role: (not role.configured, role.name.count("/")))
        owners = list(dict.fromkeys((hold.role, hold.demand.owner) for hold in self.claims.holds))
        left_out = {
            "role": len(roles) - len(shown),
            "resource": len(resources[MOST_RESOURCES:]),
            "owner": len(owners[MOST_OWNERS:]),
        }
        yield from self._of_master()
        yield from self._of_cluster(resources[:MOST_RESOURCES])
        yield _by(GaugeMetricFamily, "labels_left_out", "Values that a label's cap leaves out.", "label", left_out)
        yield from _of_roles(shown, resources[:MOST_RESOURCES])
        yield from self._of_claims(shown, resources[:MOST_RESOURCES])
        yield from self._of_holds()
        yield from self._of_owners(set(owners[:MOST_OWNERS]))
        yield from self._of_shards()

    def _of_master(self) -> Iterator[Metric]:
        queue, stats = self.engine.queue, self.engine.core.cluster.stats
        yield GaugeMetricFamily("evenhand_leader", "1, since only the leader serves metrics.", 1)
        yield _by(GaugeMetricFamily, "build_info", "The master's version.", "version", {self.cluster.version: 1})
        depths = {lane.value: queue.depth(lane) for lane in Lane}
        yield _by(GaugeMetricFamily, "queue_depth", "Work that waits in the lane.", "lane", depths)
        ages = {lane.value: queue.oldest_age(lane) for lane in Lane}
        yield _by(GaugeMetricFamily, "queue_oldest_age_seconds", "How long its oldest work has waited.", "lane", ages)
        yield _by(CounterMetricFamily, "offers_ended", "Offers, by how they ended.", "outcome", stats.offers)
        ended = {state.value: stats.ended_tasks[state] for state in TaskState if state.is_terminal}
        yield _by(CounterMetricFamily, "tasks_ended", "Tasks, by how they ended.", "state", ended)
        yield _histogram("allocation_cycle_seconds", "Time spent in one allocation cycle.", stats.cycle_seconds)
        yield _histogram("time_to_offer_seconds", "From a request to the next offer.", stats.offer_wait_seconds)

    def _of_cluster(self, resources: Sequence[str]) -> Iterator[Metric]:
        cluster = self.cluster
        states = [*(state.value for state in AgentState if state is not AgentState.OTHER), "disconnected"]
        agents = {state: self.agents_by_state.get(state, 0) for state in states}
        yield _by(GaugeMetricFamily, "agents", "Agents, by state.", "state", agents)
        gpus = {state.value: self.gpus_by_state[state] for state in GpuState if state is not GpuState.OTHER}
        yield _by(GaugeMetricFamily, "gpus", "GPUs, by state.", "state", gpus)
        yield GaugeMetricFamily("evenhand_frameworks", "Frameworks, connected or not.", cluster.frameworks)
        yield GaugeMetricFamily("evenhand_tasks", "Live tasks.", cluster.tasks)
        yield GaugeMetricFamily("evenhand_offers", "Outstanding offers.", cluster.offers)
        for name, text, amounts in (
            ("capacity", "What all agents have.", cluster.total),
            ("used", "What tasks hold.", cluster.used),
            ("offered", "What offers hold.", cluster.offered),
            ("held", "What holds have gathered.", self.claims.cluster.held),
            ("preemptible", "What preemptible tasks hold.", self.claims.cluster.preemptible),
        ):
            samples = (_amount(each, amounts.get(each, 0)) for each in resources)
            yield from _gauge(f"cluster_{name}", text, ["resource", "unit"], samples)

    def _of_claims(self, roles: Sequence[RoleStatus], resources: Sequence[str]) -> Iterator[Metric]:
        for name, (text, amounts_of) in _ROLE_CLAIMS.items():
            samples = (
                _amount(resource, amount, role.name)
                for role in roles
                for resource in resources
                if (amount := amounts_of(self.claims.of_role(role.name)).get(resource))
            )
            yield from _gauge(f"role_{name}", text, ["role", "resource", "unit"], samples)

    def _of_holds(self) -> Iterator[Metric]:
        stats, present = self.engine.core.cluster.stats, Counter(hold.cause for hold in self.claims.holds)
        yield _by(GaugeMetricFamily, "holds", "Holds, by cause.", "cause", _by_cause(present))
        yield _by(CounterMetricFamily, "holds_begun", "Holds that began.", "cause", _by_cause(stats.holds_begun))
        ended = {outcome.value: stats.holds_ended[outcome] for outcome in HoldOutcome}
        yield _by(CounterMetricFamily, "holds_ended", "Holds, by how they ended.", "outcome", ended)
        yield _by(CounterMetricFamily, "evictions", "Tasks that were evicted.", "cause", _by_cause(stats.evictions))
        samples = (
            ([role, cause], float(tasks))
            for role, counts in list(stats.evictions_by_role.items())
            for cause, tasks in _by_cause(counts).items()
        )
        text = "Tasks of exactly this role that were evicted."
        yield from _in_pieces(CounterMetricFamily, "role_evictions", text, ["role", "cause"], samples)

    def _of_owners(self, owners: Container[tuple[str, str]]) -> Iterator[Metric]:
        labels = ["role", "owner", "state", "overdue"]
        starts: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)
        for hold in self.claims.holds:
            if (hold.role, hold.demand.owner) in owners:
                starts[hold.role, hold.demand.owner, hold.state.value, str(hold.overdue).lower()].append(hold.until)
        counts = (([*values], float(len(times))) for values, times in starts.items())
        yield from _gauge("owner_holds", "Holds for the owner's tasks in exactly this role.", labels, counts)
        earliest = (([*values], min(times)) for values, times in starts.items())
        text = "When the first task of those holds is expected to start."
        yield from _gauge("owner_hold_start_timestamp_seconds", text, labels, earliest)

    def _of_shards(self) -> Iterator[Metric]:
        core = self.engine.core
        shards, moves = core.views.shards(), core.cluster.stats.shard_moves
        yield CounterMetricFamily("evenhand_shard_moves", "Agents that joined, left or changed their shard.", moves)
        for name, (text, figure_of) in _SHARD_FIGURES.items():
            samples = (([shard.spec.name], figure_of(shard)) for shard in shards)
            yield from _gauge(f"shard_{name}", text, ["shard"], samples)


@dataclass(frozen=True)
class _Piece(Collector):
    family: Metric

    def collect(self) -> Iterator[Metric]:
        yield self.family


def exposition(collector: Collector) -> Work[bytes]:
    parts, last_name = [], ""
    for family in collector.collect():
        text = generate_latest(_Piece(family))
        # The format allows the two lines of HELP and TYPE only once for a family.
        parts.append(text.split(b"\n", 2)[2] if family.name == last_name else text)
        last_name = family.name
        yield
    return b"".join(parts)


def _of_roles(roles: Sequence[RoleStatus], resources: Sequence[str]) -> Iterator[Metric]:
    for name, (text, figure_of) in _ROLE_FIGURES.items():
        yield from _gauge(f"role_{name}", text, ["role"], (([role.name], figure_of(role)) for role in roles))
    for name, (text, seconds_of) in _ROLE_TIMES.items():
        times = (([role.name], seconds) for role in roles if (seconds := seconds_of(role.policy)))
        yield from _gauge(f"role_{name}_time_limit_seconds", f"{text} Absent if the role sets none.", ["role"], times)
    for name, (text, amounts_of) in (_ROLE_USE | _ROLE_QUOTA).items():
        samples = (
            _amount(resource, amounts_of(role).get(resource, 0), role.name)
            for role in roles
            for resource in resources
            if name in _ROLE_USE or resource in amounts_of(role)
        )
        yield from _gauge(f"role_{name}", text, ["role", "resource", "unit"], samples)


def _amount(resource: str, thousandths: int, *labels: str) -> tuple[list[str], float]:
    unit, size = _UNITS.get(resource, ("count", 1))
    return [*labels, resource, unit], thousandths * size / 1000


def _by_cause(counts: Counter[HoldCause]) -> dict[str, int]:
    return {cause.value: counts[cause] for cause in HoldCause if cause is not HoldCause.OTHER}


def _gauge(name: str, text: str, labels: list[str], samples: _Samples) -> Iterator[Metric]:
    return _in_pieces(GaugeMetricFamily, name, text, labels, samples)


def _in_pieces(kind: _Kind, name: str, text: str, labels: list[str], samples: _Samples) -> Iterator[Metric]:
    while True:
        piece = kind(f"evenhand_{name}", text, labels=labels)
        for values, value in itertools.islice(samples, _SAMPLES_PER_STEP):
            piece.add_metric(values, value)
        yield piece
        if len(piece.samples) < _SAMPLES_PER_STEP:
            return


def _by(kind: _Kind, name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = kind(f"evenhand_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histogram(name: str, text: str, histogram: Histogram) -> Metric:
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"evenhand_{name}", text, buckets, histogram.sum)
