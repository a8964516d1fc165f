"""Tells frameworks why their demand waits, whenever that changes.

It looks only while some demand is open and something has happened since its last look, and rests in proportion to what
the look cost. An entry is explained once it has been open at two looks in a row, so what is served costs nothing.
"""

import functools
import itertools
from collections import OrderedDict

from evenhand.allocator.records import Entry
from evenhand.master.core.explain.inquiry import Inquiry, key_of, start_of_wait
from evenhand.master.core.explain.wording import wish
from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.records import FrameworkRecord, WatchedWait
from evenhand.master.core.state import Cluster
from evenhand.model.reasons import Reason, ReasonKind, Waiting

ENTRIES_PER_FRAMEWORK = 100
_REST_SECONDS = 0.5
# A step takes about a microsecond, so this keeps the watching to a fiftieth of the master's time.
_REST_SECONDS_PER_STEP = 0.00005
_STEPS_PER_LOOK = 10_000
_STEPS_PER_FRAMEWORK = 5


class _Look:
    def __init__(self, cluster: Cluster, offers: Offers) -> None:
        self._begin = functools.partial(Inquiry, cluster, offers)
        self._inquiry: Inquiry | None = None
        self.steps = 0

    @property
    def is_spent(self) -> bool:
        return self.steps + (self._inquiry.further_steps if self._inquiry else 0) > _STEPS_PER_LOOK

    @property
    def cost(self) -> int:
        return self.steps + (self._inquiry.steps if self._inquiry else 0)

    def explain(self, entry: Entry) -> Waiting:
        self._inquiry = self._inquiry or self._begin()
        return self._inquiry.explain(entry)


class ReasonWatch:
    """Demand that has had no explanation yet goes first."""

    def __init__(self, cluster: Cluster, offers: Offers, *, is_on: bool) -> None:
        self._is_on = is_on
        self._cluster = cluster
        self._offers = offers
        self._watched: OrderedDict[FrameworkRecord, None] = OrderedDict()
        self._rest_seconds = _REST_SECONDS
        self.is_resting = True
        # Explanations from before then are due again.
        self._changed_at = 0.0
        # After a look that did not get through: the cluster's latest event, unless it has been stirred since.
        self._unfinished_at_event: int | None = None

    def watch(self, framework: FrameworkRecord) -> None:
        if self._is_on and framework not in self._watched:
            self._watched[framework] = None
            self._watched.move_to_end(framework, last=False)
        self.stir()

    def stir(self) -> None:
        """Something may have changed."""
        self._unfinished_at_event = None
        if self.is_resting and self._watched:
            self.is_resting = False
            self._plan_look()

    def _look(self) -> None:
        # Set first, so that after a fault the next change starts the watch again.
        self.is_resting = True
        if self._unfinished_at_event != self._cluster.history.sequence:
            self._changed_at = self._cluster.now
        look, unexplained, left = _Look(self._cluster, self._offers), [], len(self._watched)
        while left and not look.is_spent:
            framework, _ = self._watched.popitem(last=False)
            left -= 1
            look.steps += _STEPS_PER_FRAMEWORK + len(framework.waits)
            for entry in self._still_open(framework):
                if look.is_spent:
                    left += 1
                    break
                self._tell(framework, entry, look.explain(entry))
            # What is on offer is open again if the offer is not used.
            if framework.waits or framework.offers:
                self._watched[framework] = None
            if any(wait.latest is None for wait in framework.waits.values()):
                unexplained.append(framework)
        for framework in reversed(unexplained):
            self._watched.move_to_end(framework, last=False)
        self._rest_seconds = max(_REST_SECONDS, _REST_SECONDS_PER_STEP * look.cost)
        # If nothing happens, the next look takes only the rest. Otherwise many entries would be looked at for ever.
        self._unfinished_at_event = self._cluster.history.sequence if left else None
        self.is_resting = not left and not unexplained
        if not self.is_resting:
            self._plan_look()

    def _plan_look(self) -> None:
        self._cluster.wake_at(self._cluster.now + self._rest_seconds, ReasonWatch._look, self)

    def _still_open(self, framework: FrameworkRecord) -> list[Entry]:
        """Notes which entries are open, and gives those that were at the last look too and are due, stalest first."""
        entries = self._cluster.allocator.open_requests(framework.id) if framework.link else ()
        declared = itertools.islice(entries, ENTRIES_PER_FRAMEWORK)
        by_key, before = {key_of(entry): entry for entry in declared}, framework.waits
        since = start_of_wait(self._cluster, framework)
        framework.waits = {key: before.get(key) or WatchedWait(since) for key in by_key}
        due = [key for key in by_key if key in before and before[key].explained_at < self._changed_at]
        return [by_key[key] for key in sorted(due, key=lambda key: before[key].explained_at)]

    def _tell(self, framework: FrameworkRecord, entry: Entry, waiting: Waiting) -> None:
        watched, first = framework.waits[key_of(entry)], waiting.reasons[0]
        watched.latest, watched.explained_at = waiting, self._cluster.now
        # Without the figures that move with every task.
        causes = [each for each in waiting.reasons if each.kind is not ReasonKind.FAIR_SHARE]
        gist = f"{wish(waiting.demand)}: " + "; ".join(map(_gist_of, causes))
        if gist != watched.told and first.kind is not ReasonKind.READY:
            watched.told = gist
            self._cluster.tell_framework(framework.link, waiting)
            message = f"{key_of(entry)[1]!r} of {framework} waits for {gist}"
            details = {"reason": first.kind.value, "demand_id": key_of(entry)[1], "summary": waiting.summary}
            self._cluster.record("request.waiting", message, framework, details, role=waiting.role)


def _gist_of(reason: Reason) -> str:
    kind = reason.kind.value.replace("_", " ")
    names = ", ".join(filter(None, (reason.role, reason.shard, reason.resource, reason.constraint)))
    return f"{kind} ({names})" if names else kind
