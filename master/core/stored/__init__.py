"""The master's records in the store, as JSON. docs/storage.md describes them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from evenhand.model.access import Principal, TokenKind
from evenhand.model.agents import AgentSpec
from evenhand.model.endpoints import Endpoint
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.frameworks import FrameworkSpec
from evenhand.model.ranges import Ranges
from evenhand.model.resources import Resources
from evenhand.model.roles import RolePolicy, check_role
from evenhand.model.shards import ShardMode, ShardSpec, check_shards
from evenhand.model.terms import Term

# Version 2 had no `missed`.
VERSION = 3

CLUSTER = "cluster"
ROLE = "role/"
TOKEN = "token/"
FRAMEWORK = "framework/"
AGENT = "agent/"
KILL = "kill/"
SHARD = "shard/"
SHARD_VERSION = "shard-version/"
PLACE = "place/"
REMOVED_FRAMEWORK = "removed-framework/"
REMOVED_AGENT = "removed-agent/"

_Json = dict[str, Any]


class StoredCluster(NamedTuple):
    """`secret` seals launches. `authority` is the cluster's own CA: its certificate and key, as PEM.

    `missed` is the time from a backup to its restore, if what happened to the tokens in it is not known.
    """

    term: Term
    secret: bytes
    authority: str
    missed: tuple[float, float] | None = None

    def taken_over(self, now: float) -> "StoredCluster":
        """The clock keeps terms rising when an old backup is restored."""
        return self._replace(term=Term(self.term.cluster, max(self.term.number + 1, int(1000 * now))))

    def encoded(self) -> bytes:
        (cluster, term), secret = self.term, self.secret.hex()
        return _dump(
            version=VERSION, id=cluster, term=term, secret=secret, authority=self.authority, missed=self.missed
        )


class StoredToken(NamedTuple):
    principal: Principal
    digest: str
    created_at: float

    def encoded(self) -> bytes:
        holder = self.principal
        rights = {"kind": holder.kind.value, "roles": holder.roles, "user": holder.user, "agent_id": holder.agent_id}
        return _dump(**rights, sha256=self.digest, created_at=self.created_at)


class StoredFramework(NamedTuple):
    """`deadline` is set while it is away."""

    spec: FrameworkSpec
    owner: str
    created_at: float
    instance: str
    deadline: float | None

    def encoded(self) -> bytes:
        spec = self.spec
        minimum = None if spec.min_offer is None else [dict(each) for each in spec.min_offer]
        described = {"name": spec.name, "roles": spec.roles, "failover": spec.failover_seconds, "min_offer": minimum}
        published = {} if spec.endpoint is None else {"endpoint": asdict(spec.endpoint)}
        standing = {"instance": self.instance, "deadline": self.deadline, "ends_with_token": spec.ends_with_token}
        return _dump(**described, **published, owner=self.owner, created_at=self.created_at, **standing)


class StoredAgent(NamedTuple):
    spec: AgentSpec
    key_digest: str
    reborn_at: float
    drain_deadline: float | None
    unreachable: bool

    def encoded(self) -> bytes:
        return _dump(
            hostname=self.spec.hostname,
            resources=_write_resources(self.spec.resources),
            attributes=dict(self.spec.attributes),
            key_sha256=self.key_digest,
            reborn_at=self.reborn_at,
            drain_deadline=self.drain_deadline,
            unreachable=self.unreachable,
        )


class StoredKill(NamedTuple):
    agent_id: str
    grace_seconds: float

    def encoded(self) -> bytes:
        return _dump(agent_id=self.agent_id, grace=self.grace_seconds)


class StoredShard(NamedTuple):
    """`position` keeps the operator's order, which settles ties."""

    position: int
    spec: ShardSpec

    def encoded(self) -> bytes:
        spec = self.spec
        return _dump(
            position=self.position,
            roles=spec.roles,
            frameworks=spec.frameworks,
            utilization=spec.utilization,
            prefer_warm=spec.prefer_warm,
            min_agents=spec.min_agents,
            max_agents=spec.max_agents,
            mode=spec.mode.value,
        )


class Place(NamedTuple):
    """An agent's shard, which is empty for the shared pool, and since when it has been there."""

    shard: str
    since: float

    def encoded(self) -> bytes:
        return _dump(shard=self.shard, since=self.since)


class Removal(NamedTuple):
    time: float
    why: str
    # Of an agent that left by itself, and so still knows how its tasks ended.
    key_digest: str = ""

    def encoded(self) -> bytes:
        return _dump(time=self.time, why=self.why, key_sha256=self.key_digest)


@dataclass(slots=True)
class StoredState:
    cluster: StoredCluster
    roles: dict[str, RolePolicy] = field(default_factory=dict)
    tokens: dict[str, StoredToken] = field(default_factory=dict)
    frameworks: dict[str, StoredFramework] = field(default_factory=dict)
    agents: dict[str, StoredAgent] = field(default_factory=dict)
    kills: dict[str, StoredKill] = field(default_factory=dict)
    removed_frameworks: dict[str, Removal] = field(default_factory=dict)
    removed_agents: dict[str, Removal] = field(default_factory=dict)
    shards: dict[str, StoredShard] = field(default_factory=dict)
    shard_versions: dict[str, int] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    @property
    def shard_specs(self) -> list[ShardSpec]:
        return [shard.spec for shard in sorted(self.shards.values(), key=lambda shard: shard.position)]


def encode_shard_version(version: int) -> bytes:
    return _dump(version=version)


def encode_policy(policy: RolePolicy) -> bytes:
    return _dump(weight=policy.weight, guarantee=dict(policy.guarantee), limit=dict(policy.limit))


def decode_state(records: Mapping[str, bytes]) -> StoredState:
    """Raises EvenhandError for records that are damaged or of a newer format."""
    key = CLUSTER
    try:
        state = StoredState(_read_cluster(json.loads(records[key])))
        for key in sorted(records.keys() - {CLUSTER}):
            kind, slash, name = key.partition("/")
            _read_into(state, kind + slash, name, json.loads(records[key]))
        key = SHARD
        check_shards(state.shard_specs)
    except _Newer as newer:
        message = f"the state is in format {newer}, and this Evenhand reads up to {VERSION}: upgrade Evenhand"
        raise invalid("", message) from None
    except (EvenhandError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise invalid("", f"the stored record {quoted(key)} is damaged or missing: restore a backup") from None
    return state


class _Newer(Exception):
    pass


def _read_cluster(row: _Json) -> StoredCluster:
    if _typed(row["version"], int) > VERSION:
        raise _Newer(row["version"])
    term = Term(_typed(row["id"], str), _typed(row["term"], int))
    missed = (float(row["missed"][0]), float(row["missed"][1])) if row.get("missed") else None
    return StoredCluster(term, bytes.fromhex(row["secret"]), _typed(row["authority"], str), missed)


def _read_into(state: StoredState, kind: str, name: str, row: _Json) -> None:
    if kind == AGENT:
        spec = AgentSpec(name, _read_resources(row["resources"]), row["hostname"], row["attributes"])
        standing = _optional_seconds(row["drain_deadline"]), _typed(row["unreachable"], bool)
        state.agents[name] = StoredAgent(spec, _typed(row["key_sha256"], str), float(row["reborn_at"]), *standing)
    elif kind == FRAMEWORK:
        endpoint = Endpoint(**row["endpoint"]) if "endpoint" in row else None
        ends_with_token = _typed(row.get("ends_with_token", False), bool)
        described = FrameworkSpec(
            row["name"], row["roles"], row["failover"], row["min_offer"], endpoint, ends_with_token
        )
        origin = _typed(row["owner"], str), float(row["created_at"])
        away_until = _optional_seconds(row["deadline"])
        state.frameworks[name] = StoredFramework(described, *origin, _typed(row["instance"], str), away_until)
    elif kind == ROLE:
        check_role("", name)
        state.roles[name] = RolePolicy(row["weight"], row["guarantee"], row["limit"])
    elif kind == TOKEN:
        principal = Principal(name, TokenKind(row["kind"]), row["roles"], row["user"], row["agent_id"])
        state.tokens[name] = StoredToken(principal, _typed(row["sha256"], str), float(row["created_at"]))
    elif kind == KILL:
        state.kills[name] = StoredKill(_typed(row["agent_id"], str), float(row["grace"]))
    elif kind == SHARD:
        members, sizes = (row["roles"], row["frameworks"]), (row["min_agents"], row["max_agents"])
        shard = ShardSpec(name, *members, row["utilization"], row["prefer_warm"], *sizes, ShardMode(row["mode"]))
        state.shards[name] = StoredShard(_typed(row["position"], int), shard)
    elif kind == SHARD_VERSION:
        state.shard_versions[name] = _typed(row["version"], int)
    elif kind == PLACE:
        state.places[name] = Place(_typed(row["shard"], str), float(row["since"]))
    else:
        removals = {REMOVED_AGENT: state.removed_agents, REMOVED_FRAMEWORK: state.removed_frameworks}[kind]
        removals[name] = Removal(float(row["time"]), _typed(row["why"], str), _typed(row["key_sha256"], str))


def _write_resources(resources: Resources) -> _Json:
    row = {
        "scalars": dict(resources.scalars),
        "ranges": {name: ranges.spans for name, ranges in resources.ranges.items()},
        "sets": {name: sorted(members) for name, members in resources.sets.items()},
        "reserved": {role: _write_resources(part) for role, part in resources.reserved.items()},
    }
    return {name: part for name, part in row.items() if part}


def _read_resources(row: _Json) -> Resources:
    return Resources(
        scalars=row.get("scalars", {}),
        ranges={name: Ranges((first, last) for first, last in spans) for name, spans in row.get("ranges", {}).items()},
        sets=row.get("sets", {}),
        reserved={role: _read_resources(part) for role, part in row.get("reserved", {}).items()},
    )


def _optional_seconds(value: Any) -> float | None:
    return None if value is None else float(value)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(kind)
    return value


def _dump(**row: object) -> bytes:
    return json.dumps(row, separators=(",", ":")).encode()
