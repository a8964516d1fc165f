"""The shards of operator.proto."""

from evenhand.model.shards import MAX_MEMBERS, ShardMode, ShardSpec, ShardStatus
from evenhand.v1 import operator_pb2 as pb
from evenhand.wire.fields import EnumCodec, read_texts

_MODES = EnumCodec(ShardMode, pb.ShardMode, "SHARD_MODE_")


def write_shard_spec(spec: ShardSpec) -> pb.ShardSpec:
    return pb.ShardSpec(
        name=spec.name,
        roles=spec.roles,
        frameworks=spec.frameworks,
        min_utilization=spec.utilization[0],
        max_utilization=spec.utilization[1],
        prefer_warm=spec.prefer_warm,
        min_agents=spec.min_agents,
        max_agents=spec.max_agents,
        mode=_MODES.number(spec.mode),
    )


def read_shard_spec(message: pb.ShardSpec) -> ShardSpec:
    return ShardSpec(
        name=message.name,
        roles=read_texts("roles", message.roles, MAX_MEMBERS),
        frameworks=read_texts("frameworks", message.frameworks, MAX_MEMBERS),
        utilization=(message.min_utilization, message.max_utilization if message.HasField("max_utilization") else 1.0),
        prefer_warm=message.prefer_warm,
        min_agents=message.min_agents,
        max_agents=message.max_agents if message.HasField("max_agents") else None,
        mode=_MODES.member("mode", message.mode) if message.mode else ShardMode.HARD,
    )


def write_shard(status: ShardStatus) -> pb.ShardStatus:
    spec = write_shard_spec(status.spec)
    return pb.ShardStatus(spec=spec, version=status.version, agents=status.agents, shortfall=status.shortfall)


def read_shard(message: pb.ShardStatus) -> ShardStatus:
    agents = dict(sorted(message.agents.items()))
    return ShardStatus(read_shard_spec(message.spec), message.version, agents, message.shortfall)
