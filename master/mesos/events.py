"""Writes the core's events as Mesos' own, in RecordIO."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from evenhand.master.mesos.bodies import encoded
from evenhand.master.mesos.resources import Json, write_attributes, write_resources
from evenhand.master.mesos.update_ids import UpdateId
from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.model.events import Offer
from evenhand.model.resources import NOTHING, Resources
from evenhand.model.tasks import TaskReason, TaskState, TaskUpdate

HEARTBEAT: Json = {"type": "HEARTBEAT"}
HEARTBEAT_SECONDS = 5.0

_LOST_UNLESS_AWARE = (TaskState.DROPPED, TaskState.GONE, TaskState.UNKNOWN, TaskState.UNREACHABLE)
_REASONS = {
    TaskReason.START_FAILED: "REASON_CONTAINER_LAUNCH_FAILED",
    TaskReason.AGENT_FAULT: "REASON_CONTAINER_LAUNCH_FAILED",
    TaskReason.USER_REFUSED: "REASON_CONTAINER_LAUNCH_FAILED",
    TaskReason.SUPERVISOR_LOST: "REASON_EXECUTOR_TERMINATED",
    TaskReason.FRAMEWORK_REMOVED: "REASON_FRAMEWORK_REMOVED",
    TaskReason.AGENT_DRAINED: "REASON_AGENT_DRAINING",
    TaskReason.AGENT_REMOVED: "REASON_AGENT_REMOVED",
    TaskReason.AGENT_STOPPED: "REASON_AGENT_REMOVED",
    TaskReason.AGENT_LOST_TASK: "REASON_AGENT_RESTARTED",
    TaskReason.AGENT_UNREACHABLE: "REASON_AGENT_REMOVED",
    TaskReason.OFFER_GONE: "REASON_INVALID_OFFERS",
    TaskReason.DOES_NOT_FIT: "REASON_TASK_INVALID",
    TaskReason.OUT_OF_MEMORY: "REASON_CONTAINER_LIMITATION_MEMORY",
    TaskReason.FORBIDDEN: "REASON_TASK_UNAUTHORIZED",
    TaskReason.EVICTED: "REASON_CONTAINER_PREEMPTED",
}
# Frameworks look for these words, to know that their id is spent.
_FAREWELLS = {ErrorCode.REMOVED: "Framework has been removed: ", ErrorCode.REPLACED: "Framework failed over: "}


def framed(events: Iterable[Json]) -> bytes:
    """A heartbeat comes last, since some clients see an event only when the next one begins."""
    return b"".join(b"%d\n%s" % (len(data), data) for data in map(encoded, itertools.chain(events, [HEARTBEAT])))


def write_error(error: EvenhandError) -> Json:
    return {"type": "ERROR", "error": {"message": _FAREWELLS.get(error.code, "") + str(error)}}


def write_offers(offers: Sequence[Offer], framework_id: str, capabilities: frozenset[str]) -> Json:
    refined = "RESERVATION_REFINEMENT" in capabilities
    written = [
        {
            "id": {"value": offer.id},
            "framework_id": {"value": framework_id},
            "agent_id": {"value": offer.agent_id},
            "hostname": offer.hostname,
            "allocation_info": {"role": offer.role},
            "resources": write_resources(_by_reservation(offer), allocated_to=offer.role, refined=refined),
            "attributes": write_attributes(offer.attributes),
        }
        for offer in offers
    ]
    return {"type": "OFFERS", "offers": {"offers": written}}


def write_update(update: TaskUpdate, capabilities: frozenset[str]) -> Iterator[Json]:
    """The events for an update: none where Mesos would say nothing."""
    state = update.state
    if update.reason is TaskReason.AGENT_AWAITED:
        # TASK_LOST would make the framework start a second copy.
        return
    if state is TaskState.KILLING and "TASK_KILLING_STATE" not in capabilities:
        if update.sequence:
            return
        state = TaskState.RUNNING
    is_lost = state in _LOST_UNLESS_AWARE and "PARTITION_AWARE" not in capabilities
    status: Json = {
        "task_id": {"value": update.task_id},
        "state": "TASK_LOST" if is_lost else f"TASK_{state.name}",
        "source": "SOURCE_EXECUTOR" if update.sequence and state is not TaskState.GONE else "SOURCE_MASTER",
        "timestamp": update.time,
    }
    if update.agent_id:
        status["agent_id"] = {"value": update.agent_id}
    if update.sequence:
        status["uuid"] = str(UpdateId.of(update.launch_id, update.sequence))
        status["executor_id"] = status["task_id"]
    if reason := _reason(update):
        status["reason"] = reason
    if message := _message(update):
        status["message"] = message
    yield {"type": "UPDATE", "update": {"status": status}}


def _reason(update: TaskUpdate) -> str:
    if update.state is TaskState.ERROR:
        return _REASONS.get(update.reason, "REASON_TASK_INVALID")
    if update.sequence or update.reason in (TaskReason.OFFER_GONE, TaskReason.AGENT_UNREACHABLE):
        return _REASONS.get(update.reason, "")
    return "REASON_RECONCILIATION"


def _message(update: TaskUpdate) -> str:
    if update.reason is TaskReason.EXITED and update.exit_code is not None:
        return f"Command exited with status {update.exit_code}"
    return update.message


def _by_reservation(offer: Offer) -> Resources:
    if not offer.reservations:
        return offer.resources
    return offer.resources - sum(offer.reservations.values(), NOTHING) + Resources(reserved=offer.reservations)
