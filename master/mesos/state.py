"""The endpoints that list the cluster's state."""

import re
from collections.abc import Callable, Iterator, Mapping

from aiohttp.typedefs import Handler

from evenhand.master.core.machine import MasterCore
from evenhand.master.mesos import state_listings as listings
from evenhand.master.mesos.access import Access, Call
from evenhand.master.mesos.state_metrics import snapshot
from evenhand.master.mesos.state_stream import Streamer, Text, json_object
from evenhand.model.errors import invalid, quoted

_DEFAULT_TASK_LIMIT = 100


def state_routes(access: Access, streamer: Streamer) -> Iterator[tuple[str, str, Handler]]:
    def serving(rpc: str, text_of: Callable[[MasterCore, Call], Text]) -> Handler:
        return access.like(rpc, lambda call: streamer.send(call, text_of(call.term.engine.core, call)))

    yield "GET", "/slaves", serving("ListAgents", _agents)
    yield "GET", "/frameworks", serving("ListFrameworks", _frameworks)
    yield "GET", "/tasks", serving("ListTasks", _tasks)
    yield "GET", "/roles", serving("ListRoles", _roles)
    yield "GET", "/metrics/snapshot", serving("GetCluster", lambda core, _: snapshot(core))


def _agents(core: MasterCore, call: Call) -> Text:
    return listings.list_agents(core, call.request.query.get("slave_id", ""))


def _frameworks(core: MasterCore, call: Call) -> Text:
    return listings.list_frameworks(core, call.caller, call.request.query.get("framework_id", ""))


def _roles(core: MasterCore, _call: Call) -> Text:
    return json_object({}, roles=listings.list_roles(core, listings.role_summary))


def _tasks(core: MasterCore, call: Call) -> Text:
    given = call.request.query
    if (order := given.get("order") or "des") not in ("asc", "des", "desc"):
        raise invalid("order", f"must be asc or des, not {quoted(order)}")
    limit, offset = _whole(given, "limit", _DEFAULT_TASK_LIMIT), _whole(given, "offset", 0)
    if offset < 0:
        raise invalid("offset", f"must not be negative, as {offset} is")
    ids = given.get("task_id", ""), given.get("framework_id", "")
    return listings.list_tasks(core, call.caller, listings.TaskQuery(limit, offset, order == "asc", *ids))


def _whole(query: Mapping[str, str], name: str, default: int) -> int:
    text = query.get(name) or str(default)
    if not re.fullmatch(r"-?[0-9]{1,20}", text):
        raise invalid(name, f"must be a whole number, not {quoted(text)}")
    return int(text)
