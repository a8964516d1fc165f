"""Puts reasons into words, with what would help."""

import dataclasses
import shlex
from collections.abc import Mapping

from evenhand.master.core.cluster import Cluster
from evenhand.model.amounts import format_amounts
from evenhand.model.demand import Demand
from evenhand.model.phrases import amount_of, amounts_in_words, counted, duration, percent, short_amount
from evenhand.model.reasons import Reason, ReasonKind, Waiting

_LACK_OF_ROOM = (ReasonKind.CLUSTER_FULL, ReasonKind.FRAGMENTED, ReasonKind.FITS_NO_AGENT)
_REASONS_IN_SUMMARY = 3


def worded(cluster: Cluster, reason: Reason, own_framework_id: str = "") -> Reason:
    message, remedy = (
        _quota_words(cluster, reason) or _room_words(cluster, reason) or _offer_words(cluster, reason, own_framework_id)
    )
    return dataclasses.replace(reason, message=message, remedy=remedy)


def summary_of(waiting: Waiting) -> str:
    first = waiting.reasons[0]
    sentences = [f"Waiting for {wish(waiting.demand)}: {first.message}."]
    sentences += (f"{_capitalised(each.message)}." for each in waiting.reasons[1:_REASONS_IN_SUMMARY])
    if waiting.agents_with_room:
        verb = "has" if waiting.agents_with_room == 1 else "have"
        sentences.append(f"{waiting.agents_with_room} of {counted(waiting.agents, 'agent')} {verb} room.")
    elif waiting.nearest_miss and first.kind in _LACK_OF_ROOM:
        miss = waiting.nearest_miss
        sentences.append(f"The nearest is {miss.agent_id}, which lacks {amounts_in_words(miss.lacks)}.")
    if waiting.declined:
        sentences.append(f"The framework last declined because: {waiting.declined!r}.")
    return " ".join([*sentences, *filter(None, [first.remedy])])


def wish(demand: Demand | None) -> str:
    if demand is None or demand.shape is None:
        return "any offer"
    ports = {"ports": 1000 * (demand.ports + demand.shape.ports.size)}
    return amounts_in_words({**demand.shape.scalars, **(ports if ports["ports"] else {})})


def _quota_words(cluster: Cluster, reason: Reason) -> tuple[str, str] | None:
    role, resource = reason.role, reason.resource
    held, bound = short_amount(resource, reason.held), amount_of(resource, reason.bound)
    match reason.kind:
        case ReasonKind.LIMIT:
            limit = cluster.allocator.policy(role).limit
            raised = _role_set(role, "--limit", {**limit, resource: reason.held + reason.needed})
            if reason.needed > reason.bound:
                return (
                    f"role {role} is limited to {bound}, which is less than one task needs",
                    f"Raise it with: {raised}",
                )
            standing = "is at" if reason.held >= reason.bound else "is too near"
            return f"role {role} {standing} its limit ({held} of {bound})", f"Raise it with: {raised}"
        case ReasonKind.GUARANTEE:
            guarantee = cluster.allocator.policy(role).guarantee
            lowered = _role_set(
                role, "--guarantee", {**guarantee, resource: max(reason.held, reason.bound - reason.needed)}
            )
            message = f"the room is kept for the guarantee of role {role}, which uses {held} of its {bound}"
            return message, f"Add agents, or lower it with: {lowered}"
        case ReasonKind.AGENTS_AWAITED:
            agents = counted(len(cluster.awaited), "agent")
            message = f"role {role} has a limit, and the master awaits {agents}{_within(cluster, reason)}"
            return message, "Remove any that will not return with: evenhand agent remove --force AGENT"
        case ReasonKind.FAIR_SHARE:
            shares = f"a share of {percent(reason.rival_share)} against {percent(reason.share)}"
            rival = f"{_framework(cluster, reason.framework_id)} in role {role}"
            return f"{rival} is ahead for room that comes free, with {shares} before weights", ""
    return None


def _room_words(cluster: Cluster, reason: Reason) -> tuple[str, str] | None:
    agents, resource = counted(reason.agents, "agent"), reason.resource
    needed, bound = amount_of(resource, reason.needed), amount_of(resource, reason.bound)
    match reason.kind:
        case ReasonKind.NO_AGENTS:
            return "the cluster has no agents", "Start one with: evenhand serve agent"
        case ReasonKind.CONSTRAINT:
            message = f"the constraint {reason.constraint} rules out {agents}"
            return message, "Compare it with the attributes in: evenhand agent list"
        case ReasonKind.FITS_NO_AGENT:
            detail = f" (it needs {needed})" if reason.needed else f" (it needs {resource})" if resource else ""
            return f"it fits no agent, even an empty one{detail}", "Ask for less, or add a larger agent."
        case ReasonKind.RESERVED:
            return f"what it needs on {agents} is reserved for role {reason.role}", f"Run it in role {reason.role}."
        case ReasonKind.CLUSTER_FULL:
            detail = f" ({bound} free on the {agents} that could run it)" if resource else ""
            return f"the cluster is full{detail}", "It starts when tasks end, or when agents are added."
        case ReasonKind.FRAGMENTED:
            message = f"the free room is fragmented ({bound} in all, but not enough on any one of {agents})"
            return message, "It starts when tasks end; smaller tasks would start now."
        case ReasonKind.DRAINING:
            return (
                f"{agents} that could run it {_is(reason.agents)} draining",
                "End that with: evenhand agent activate AGENT",
            )
        case ReasonKind.AGENT_AWAY:
            return (
                f"{agents} that could run it {_is(reason.agents)} not connected",
                "See which with: evenhand agent list",
            )
    return None


def _offer_words(cluster: Cluster, reason: Reason, own_framework_id: str) -> tuple[str, str]:
    agents, within = counted(reason.agents, "agent"), _within(cluster, reason)
    match reason.kind:
        case ReasonKind.SUPPRESSED:
            return (
                f"the framework has suppressed offers in role {reason.role}",
                "It must call REVIVE, or send a request.",
            )
        case ReasonKind.FILTERED:
            return (
                f"the framework declined the {agents} with room, and its filter stands{within}",
                "It can call CLEAR_FILTERS.",
            )
        case ReasonKind.BACKED_OFF if reason.agents:
            return f"the framework let offers of {agents} go unused, and is backed off from them{within}", ""
        case ReasonKind.BACKED_OFF:
            return f"the framework left offers unanswered, and is backed off{within}", "Check that it is not stuck."
        case ReasonKind.IN_OFFER if reason.framework_id == own_framework_id:
            return f"the room on {agents} sits in the framework's own offers", "It must accept or decline them."
        case ReasonKind.IN_OFFER:
            holder = _framework(cluster, reason.framework_id)
            return (
                f"the room on {agents} sits in offers to {holder}{within}",
                "An offer that is not answered is taken back.",
            )
        case ReasonKind.DISCONNECTED:
            return f"the framework is disconnected, and its tasks are kept{within}", "Restart it."
    return "nothing stops it, and an offer is about to be made", ""


def _role_set(role: str, flag: str, amounts: Mapping[str, int]) -> str:
    return shlex.join(["evenhand", "role", "set", role, flag, format_amounts(amounts)])


def _framework(cluster: Cluster, framework_id: str) -> str:
    return f"framework {cluster.frameworks[framework_id].spec.name!r}"


def _within(cluster: Cluster, reason: Reason) -> str:
    return "" if reason.until is None else f" for up to {duration(max(reason.until - cluster.now, 1))}"


def _is(count: int) -> str:
    return "is" if count == 1 else "are"


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
