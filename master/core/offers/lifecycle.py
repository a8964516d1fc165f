"""The life of an offer: made, then answered, rescinded or expired."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from evenhand.allocator import Grant
from evenhand.master.core.offers.backoff import AgentBackoff
from evenhand.master.core.state import AgentRecord, Cluster, FrameworkRecord, OfferRecord
from evenhand.model.backoff import Backoff
from evenhand.model.errors import invalid, quoted
from evenhand.model.events import Offer, Rescinded
from evenhand.model.gangs import GangPlace
from evenhand.model.resources import Resources

_OFFER_ID = re.compile(r"o-[0-9a-z]{1,32}-[0-9]{1,20}")
_PAUSES = Backoff(1.0, 120.0)
_SEARCH_EVERY_SECONDS = 0.25
# Keeps the searching to about a tenth of the master's time, however many offers are overdue.
_REST_SECONDS_PER_OFFER = 0.0001
_RESCINDS_PER_STEP = 500
_UNRESERVED: Mapping[str, Resources] = {}


@dataclass(slots=True, eq=False)
class _Penalty:
    """What a framework has incurred by leaving offers unanswered."""

    # How long it may keep an offer that another needs. 0 stands for the setting.
    allowance_seconds: float = 0.0
    # Since it last answered an offer.
    pauses: int = 0
    paused_at: float = -math.inf
    paused_until: float = -math.inf


class Offers:
    def __init__(self, cluster: Cluster, backoff: AgentBackoff) -> None:
        self._cluster = cluster
        self._backoff = backoff
        self._id_prefix = f"o-{cluster.epoch}-"
        # Frameworks that have held an offer past their allowance.
        self._slow: dict[FrameworkRecord, None] = {}
        self._search_is_due = False
        self._penalties: dict[FrameworkRecord, _Penalty] = {}

    @property
    def has_work(self) -> bool:
        return self._cluster.allocator.has_work or self._search_is_due or self._backoff.awaits_allocation

    def make(self, max_steps: int) -> list[OfferRecord]:
        """Runs a slice of an allocation cycle, and sends the offers."""
        cluster, made = self._cluster, []
        now, tell = cluster.now, cluster.links.tell_framework
        for grant in cluster.allocator.allocate(now, max_steps=max_steps):
            framework, agent = cluster.frameworks[grant.framework_id], cluster.agents[grant.agent_id]
            if not framework.offers:
                self._watch(framework, now)
            offer_id = f"{self._id_prefix}{grant.serial}"
            agents = [cluster.agents[each.agent_id] for each in grant.gang] if grant.gang else (agent,)
            framework.offers[offer_id] = offer = OfferRecord(offer_id, grant, framework, agent, now, agents)
            made.append(offer)
            tell(framework.link, describe(offer))
        self._backoff.offered(made)
        if not cluster.allocator.has_work:
            self._backoff.allocation_finished(10 * max_steps)
            if self._search_is_due:
                self._rescind_what_is_in_the_way()
        return made

    def decline(self, offers: Collection[OfferRecord], refuse_seconds: float) -> None:
        self._cluster.allocator.decline([offer.grant for offer in offers], self._cluster.now, refuse_seconds)
        self._cluster.stats.offers["declined"] += len(offers)
        for offer in offers:
            self._answered(offer, launched=False)

    def accepted(self, offers: Collection[OfferRecord], *, launched: bool) -> None:
        """Ends offers that the allocator has been given an ACCEPT for."""
        self._cluster.stats.offers["accepted"] += len(offers)
        for offer in offers:
            self._answered(offer, launched=launched)

    def rescind(self, grants: Iterable[Grant], message: str) -> None:
        """Takes offers back through no fault of their holders."""
        for offer in self._take_back(map(self._offer_of, grants), message, "rescinded"):
            for agent in offer.agents:
                self._backoff.resources_returned(agent)

    def review_agent(self, agent: AgentRecord, why_not: str) -> None:
        """Offers the agent if it is connected and in service, and otherwise takes its offers back."""
        if not agent.unreachable:
            allocator = self._cluster.allocator
            in_service = agent.link is not None and agent.drain_deadline is None and not agent.removed
            in_service = in_service and not (agent.is_stopping or agent.problem)
            in_service = in_service and not self._cluster.shards.is_unassigned(agent.spec.id)
            allocator.set_agent_active(agent.spec.id, in_service)
            if not in_service:
                self.rescind(allocator.offers_on(agent.spec.id), why_not)

    def rescind_gpus(self, agent: AgentRecord, gpu_ids: Set[str]) -> None:
        """Takes back the offers that hold any of these devices of the agent."""
        agent_id = agent.spec.id
        holding = [
            grant
            for grant in self._cluster.allocator.offers_on(agent_id)
            if any(part.agent_id == agent_id and not gpu_ids.isdisjoint(part.gpus) for part in grant.gang or [grant])
        ]
        self.rescind(holding, "one of its GPUs is out of service")

    def give_up(self, offers: Iterable[OfferRecord], message: str, outcome: str = "abandoned") -> None:
        """Takes back offers that their holder let go. That counts as declining, or it could hoard that way."""
        for offer in self._take_back(offers, message, outcome):
            for agent in offer.agents:
                self._backoff.passed_over(offer.framework, agent)

    def expiry_of_all(self, framework: FrameworkRecord) -> float:
        """When the last of the framework's offers expires. It must hold some."""
        return next(reversed(framework.offers.values())).made_at + self._cluster.settings.offer_timeout_seconds

    def paused_until(self, framework: FrameworkRecord) -> float:
        """When a paused framework gets offers again."""
        return self._penalties[framework].paused_until

    def forget_framework(self, framework: FrameworkRecord) -> None:
        self._slow.pop(framework, None)
        self._penalties.pop(framework, None)
        self._cluster.cancel_wake(self._check_age, framework)
        self._cluster.cancel_wake(self._resume, framework)

    def _answered(self, offer: OfferRecord, *, launched: bool) -> None:
        framework = offer.framework
        del framework.offers[offer.id]
        for agent in offer.agents:
            if launched:
                self._backoff.launched(framework, agent)
            else:
                self._backoff.passed_over(framework, agent)
        if framework in self._penalties:
            self._lift_penalty(offer)

    def _lift_penalty(self, answered: OfferRecord) -> None:
        """Ends the pause, as any answer does. A prompt one resets the allowance too."""
        cluster, framework = self._cluster, answered.framework
        penalty = self._penalties[framework]
        if penalty.pauses:
            penalty.pauses = 0
            self._resume(framework)
        if penalty.allowance_seconds and cluster.now - answered.made_at <= cluster.settings.rescind_after_seconds:
            penalty.allowance_seconds = 0.0
            cluster.wake_by(cluster.now, self._check_age, framework)
        if not penalty.allowance_seconds:
            del self._penalties[framework]

    def _offer_of(self, grant: Grant) -> OfferRecord:
        return self._cluster.frameworks[grant.framework_id].offers[f"{self._id_prefix}{grant.serial}"]

    def _take_back(self, offers: Iterable[OfferRecord], message: str, outcome: str) -> list[OfferRecord]:
        taken = list(dict.fromkeys(offers))
        self._cluster.stats.offers[outcome] += len(taken)
        self._cluster.allocator.decline([offer.grant for offer in taken], self._cluster.now, 0)
        for offer in taken:
            del offer.framework.offers[offer.id]
            self._cluster.links.tell_framework(offer.framework.link, Rescinded(offer.id, message))
        return taken

    def _allowance(self, framework: FrameworkRecord) -> float:
        settings, penalty = self._cluster.settings, self._penalties.get(framework)
        return min(
            (penalty and penalty.allowance_seconds) or settings.rescind_after_seconds, settings.offer_timeout_seconds
        )

    def _watch(self, framework: FrameworkRecord, made_at: float) -> None:
        self._cluster.wake_by(made_at + self._allowance(framework), self._check_age, framework)

    def _check_age(self, framework: FrameworkRecord) -> None:
        """One timer per framework follows its oldest offer."""
        cluster = self._cluster
        timeout = cluster.settings.offer_timeout_seconds
        expired = list(itertools.islice(self._older_than(framework, timeout), _RESCINDS_PER_STEP))
        self._pause(framework, expired, f"not answered within {timeout:g} s")
        self._slow.pop(framework, None)
        if framework.offers:
            made_at = next(iter(framework.offers.values())).made_at
            if made_at + self._allowance(framework) > cluster.now:
                self._watch(framework, made_at)
            else:
                self._slow[framework] = None
                # Never due at once, so that a long run of expiries leaves room for other work.
                due = max(made_at + timeout, math.nextafter(cluster.now, math.inf))
                cluster.wake_by(due, self._check_age, framework)
                self._search_is_due = True

    def _older_than(self, framework: FrameworkRecord, seconds: float) -> Iterable[OfferRecord]:
        now = self._cluster.now
        return itertools.takewhile(lambda offer: offer.made_at + seconds <= now, framework.offers.values())

    def _rescind_what_is_in_the_way(self) -> None:
        cluster = self._cluster
        offers = (offer for each in self._slow for offer in self._older_than(each, self._allowance(each)))
        overdue = {offer.grant: offer for offer in offers}
        with self._backoff.turns_ignored(dict.fromkeys(agent for offer in overdue.values() for agent in offer.agents)):
            in_the_way = cluster.allocator.offers_in_the_way(overdue) if overdue else []
        by_holder: dict[FrameworkRecord, list[OfferRecord]] = {}
        for grant in in_the_way:
            by_holder.setdefault(overdue[grant].framework, []).append(overdue[grant])
        for framework, unanswered in by_holder.items():
            allowance = self._allowance(framework)
            self._penalties.setdefault(framework, _Penalty()).allowance_seconds = 2 * allowance
            self._pause(framework, unanswered, f"not answered within {allowance:g} s, and another framework needs it")
        for framework in list(self._slow):
            self._check_age(framework)
        self._search_is_due = False
        if self._slow:
            rest = max(_SEARCH_EVERY_SECONDS, _REST_SECONDS_PER_OFFER * len(overdue))
            cluster.wake_by(cluster.now + rest, Offers._ask_for_search, self)

    def _ask_for_search(self) -> None:
        self._search_is_due = True

    def _pause(self, framework: FrameworkRecord, unanswered: Sequence[OfferRecord], message: str) -> None:
        if not unanswered:
            return
        cluster, penalty = self._cluster, self._penalties.setdefault(framework, _Penalty())
        # Offers that were out together are one offence, even if they are taken back one by one.
        if not penalty.pauses or any(offer.made_at >= penalty.paused_at for offer in unanswered):
            penalty.pauses += 1
        seconds = _PAUSES.after(penalty.pauses)
        penalty.paused_at, penalty.paused_until = cluster.now, cluster.now + seconds
        cluster.allocator.set_paused(framework.id, True)
        cluster.wake_at(penalty.paused_until, self._resume, framework)
        self.give_up(unanswered, message, "expired")
        news = f"{framework} left {len(unanswered)} offers unanswered, and gets none for {seconds:g} s"
        cluster.record("offer.unanswered", news, framework)

    def _resume(self, framework: FrameworkRecord) -> None:
        self._cluster.cancel_wake(self._resume, framework)
        self._cluster.allocator.set_paused(framework.id, False)


def describe(offer: OfferRecord) -> Offer:
    grant, spec = offer.grant, offer.agent.spec
    resources, reserved = grant.resources, _UNRESERVED
    if grant.bundle.reserved:
        resources, reserved = resources.flattened(), resources.reserved
    return Offer(
        offer.id,
        spec.id,
        spec.hostname,
        grant.role,
        resources,
        reserved,
        spec.attributes,
        grant.entries,
        grant.preemptible,
        places_of(grant) if grant.gang else (),
        _gpus_in(grant.gang[0] if grant.gang else grant),
    )


def places_of(grant: Grant) -> tuple[GangPlace, ...]:
    return tuple(GangPlace(each.agent_id, each.agent.spec.hostname, each.places, _gpus_in(each)) for each in grant.gang)


def _gpus_in(grant: Grant) -> dict[str, int]:
    """An agent that lists no GPUs picks its own, so the allocator's are only a guess."""
    return grant.gpus if grant.agent.spec.gpus else {}


def outstanding(framework: FrameworkRecord, offer_ids: Sequence[str]) -> list[OfferRecord]:
    """The named offers that the framework still holds. An id that no master could have made is refused."""
    offers = []
    for index, offer_id in enumerate(offer_ids):
        if offer := framework.offers.get(offer_id):
            offers.append(offer)
        elif not _OFFER_ID.fullmatch(offer_id):
            raise invalid(f"offer_ids[{index}]", f"{quoted(offer_id)} is not an offer id")
    return offers
