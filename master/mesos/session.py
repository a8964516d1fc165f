"""Translates between one Mesos subscription and its link in the core."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from evenhand.master.core.links import FrameworkLink
from evenhand.master.core.machine import MasterCore
from evenhand.master.core.state import FrameworkRecord
from evenhand.master.mesos.calls import Launch, MesosCall, Request, Unsupported
from evenhand.master.mesos.events import HEARTBEAT_SECONDS, write_error, write_offers, write_update
from evenhand.master.mesos.framework_info import FrameworkInfo
from evenhand.master.mesos.resources import Json
from evenhand.master.mesos.update_ids import UpdateId
from evenhand.model import calls
from evenhand.model.demand import Demand
from evenhand.model.errors import EvenhandError, invalid, quoted
from evenhand.model.events import Closed, Event, Offer, Reply, Rescinded
from evenhand.model.tasks import TaskReason, TaskSpec, TaskState, TaskUpdate

# Call ids. They only say what becomes of the reply.
SUBSCRIPTION, _ORDINARY, _LAUNCH = 1, 2, 3

_CLASSIC_OFFERS = (Demand("offers"),)


class Session:
    def __init__(self, core: MasterCore, link: FrameworkLink, info: FrameworkInfo, master_info: Json) -> None:
        self._core, self._link, self._master_info = core, link, master_info
        self._capabilities = info.capabilities
        self.framework_id = ""
        # The launches with updates that this stream has sent, by the first part of their uuids.
        self._launches: dict[bytes, str] = {}
        # By role, the entries of its last REQUEST.
        self._requested: dict[str, list[str]] = {}
        self._lost_agents: set[str] = set()
        self._is_tearing_down = False

    def apply(self, call: MesosCall) -> None:
        """Applies a call. To be called in the engine's turn."""
        framework = self._link.framework
        if isinstance(call, calls.Subscribe):
            self._core.call(self._link, SUBSCRIPTION, call)
        elif framework is not None:
            self._apply(framework, call)

    def write(self, events: Sequence[Event]) -> Iterator[Json]:
        for are_offers, run in itertools.groupby(events, lambda event: isinstance(event, Offer)):
            if are_offers:
                offers = [offer for offer in run if isinstance(offer, Offer)]
                self._lost_agents.difference_update(offer.agent_id for offer in offers)
                yield write_offers(offers, self.framework_id, self._capabilities)
            else:
                yield from itertools.chain.from_iterable(map(self._write, run))

    def _apply(self, framework: FrameworkRecord, call: MesosCall) -> None:
        match call:
            case Launch():
                self._launch(framework, call)
            case Request():
                self._request(framework, call)
            case UpdateId():
                self._acknowledge(framework, call)
            case Unsupported():
                self._tell(Reply(_ORDINARY, invalid("", call.message)))
            case FrameworkInfo():
                self._capabilities = call.capabilities
                self._requested = {role: each for role, each in self._requested.items() if role in call.spec.roles}
                self._call(calls.UpdateFramework(call.spec, call.suppressed_roles))
            case calls.Decline():
                self._decline(framework, call.offer_ids, call.refuse_seconds)
            case calls.Reconcile():
                # As in Mesos, the agent's id matters only for a task that the master does not know.
                known = [each.task_id for each in call.expected if each.task_id in framework.tasks_by_id]
                unknown = [each for each in call.expected if each.task_id not in framework.tasks_by_id]
                self._call(calls.Reconcile([*call.task_ids, *known], unknown))
            case calls.Revive():
                self._withdraw_spent_requests(framework, call.roles or framework.spec.roles)
                self._call(call)
            case _:
                self._is_tearing_down |= isinstance(call, calls.Teardown)
                self._call(call)

    def _call(self, call: calls.Call) -> None:
        self._core.call(self._link, _ORDINARY, call)

    def _tell(self, event: Event) -> None:
        self._core.cluster.links.tell_framework(self._link, event)

    def _decline(self, framework: FrameworkRecord, offer_ids: Sequence[str], refuse_seconds: float | None) -> None:
        self._call(calls.Decline([each for each in offer_ids if each in framework.offers], refuse_seconds))

    def _acknowledge(self, framework: FrameworkRecord, update: UpdateId) -> None:
        if launch_id := self._launches.get(update.launch):
            self._call(calls.Acknowledge([(launch_id, update.sequence)]))
            if launch_id not in framework.tasks:
                del self._launches[update.launch]

    def _launch(self, framework: FrameworkRecord, call: Launch) -> None:
        """Mesos answers every task with an update and spends the offers, where the core may refuse the whole call."""
        offers = [framework.offers[each] for each in call.offer_ids if each in framework.offers]
        agent_id = offers[0].agent.spec.id if offers else ""
        if call.error:
            self._tell(Reply(_ORDINARY, invalid("", call.error)))
        tasks: dict[str, TaskSpec] = {}
        for task, named_agent in call.tasks:
            if task.id in tasks or task.id in framework.tasks_by_id:
                cause = "is in use by a task that is live or whose last update is not acknowledged"
                call.refused.append((task.id, f"the task id {quoted(task.id)} {cause}"))
            elif len(offers) == 1 and named_agent not in ("", agent_id):
                call.refused.append((task.id, f"it names the agent {quoted(named_agent)}, not that of its offer"))
            else:
                tasks[task.id] = task
        for task_id, message in call.refused:
            self._refuse(framework, TaskUpdate(task_id, TaskState.ERROR, agent_id=agent_id, message=message))
        position = len(self._link.outbox)
        self._core.call(self._link, _LAUNCH, calls.Accept(call.offer_ids, list(tasks.values()), call.refuse_seconds))
        reply = self._link.outbox[position]
        if isinstance(reply, Reply) and reply.error is not None:
            self._decline(framework, call.offer_ids, 0)
            for task_id in tasks:
                update = TaskUpdate(task_id, TaskState.DROPPED, reason=TaskReason.OFFER_GONE, message=str(reply.error))
                self._refuse(framework, update)

    def _refuse(self, framework: FrameworkRecord, update: TaskUpdate) -> None:
        self._core.refuse_task(framework, dataclasses.replace(update, time=self._core.cluster.now))

    def _request(self, framework: FrameworkRecord, call: Request) -> None:
        for role in [role for role in self._requested if role not in call.by_role]:
            self._withdraw(role)
        for role, entries in call.by_role.items():
            self._requested[role] = [entry.id for entry in entries]
            self._call(calls.RequestResources(role, entries))

    def _withdraw_spent_requests(self, framework: FrameworkRecord, roles: Sequence[str]) -> None:
        """A framework that meant its REQUEST as a hint expects offers again after REVIVE."""
        allocator = self._core.cluster.allocator
        for role in [role for role in roles if role in self._requested]:
            if not any(each.count for each in allocator.demand_status(framework.id, role, self._requested[role])):
                self._withdraw(role)

    def _withdraw(self, role: str) -> None:
        del self._requested[role]
        self._call(calls.RequestResources(role, _CLASSIC_OFFERS))

    def _write(self, event: Event) -> Iterator[Json]:
        match event:
            case TaskUpdate():
                if event.sequence:
                    self._launches[UpdateId.of(event.launch_id, 0).launch] = event.launch_id
                yield from write_update(event, self._capabilities)
                if _shows_lost_agent(event) and event.agent_id not in self._lost_agents:
                    self._lost_agents.add(event.agent_id)
                    yield {"type": "FAILURE", "failure": {"agent_id": {"value": event.agent_id}}}
            case Rescinded():
                yield {"type": "RESCIND", "rescind": {"offer_id": {"value": event.offer_id}}}
            case Reply(error=EvenhandError() as error) if event.call_id != _LAUNCH:
                yield write_error(error)
            case Reply() if event.call_id == SUBSCRIPTION:
                self.framework_id = event.framework_id
                subscribed = {
                    "framework_id": {"value": event.framework_id},
                    "heartbeat_interval_seconds": HEARTBEAT_SECONDS,
                    "master_info": self._master_info,
                }
                yield {"type": "SUBSCRIBED", "subscribed": subscribed}
            case Closed() if not self._is_tearing_down:
                yield write_error(event.error)


def _shows_lost_agent(update: TaskUpdate) -> bool:
    is_removed = update.reason is TaskReason.AGENT_REMOVED and update.sequence > 0
    return is_removed or update.reason is TaskReason.AGENT_UNREACHABLE
