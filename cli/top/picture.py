"""All that `evenhand top` shows at one moment."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.cli.jobs.names import JobNames
from evenhand.cli.output.json_output import (
    JsonObject,
    roles_json,
    to_json,
    with_jobs,
)
from evenhand.cli.output.why_text import JobsOf
from evenhand.client import Operator
from evenhand.model import ClusterStatus, Explanation, HoldStatus, RoleStatus, ShardStatus


@dataclass(frozen=True, slots=True)
class Picture:
    time: float
    cluster: ClusterStatus
    roles: Sequence[RoleStatus]
    why: Explanation
    shards: Sequence[ShardStatus] = ()
    holds: Sequence[HoldStatus] = ()
    jobs_of: JobsOf = lambda _: ()


async def take_picture(operator: Operator, names: JobNames, max_entries: int = 0) -> Picture:
    """With `max_entries` 0, the master chooses how many waiting entries to explain."""
    cluster, roles = await operator.cluster(), await operator.list_roles()
    (why,) = await operator.why(max_entries=max_entries)
    shards, holds = await operator.list_shards(), await operator.list_holds()
    await names.look_up(why.waiting)
    return Picture(time.time(), cluster, roles, why, shards, holds, names.of)


def picture_json(picture: Picture) -> JsonObject:
    return {
        "time": picture.time,
        **to_json(picture.cluster),
        "roles": roles_json(picture.roles, awaits_agents=picture.cluster.awaited_agents > 0),
        "waiting": [with_jobs(waiting, picture.jobs_of(waiting)) for waiting in picture.why.waiting],
        "more": picture.why.more,
        "shards": picture.shards,
        "holds": picture.holds,
    }
