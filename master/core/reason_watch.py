"""Tells frameworks why their demand waits, whenever that changes.

It looks only while some demand is open and something has happened since its last look, and rests in proportion to what
the look cost. An entry is explained once it has been open at two looks in a row, so what is served costs nothing.
"""

import itertools
from collections import OrderedDict

from evenhand.allocator.records import Entry
from evenhand.master.core.cluster import Cluster
from evenhand.master.core.inquiry import Inquiry, key_of
from evenhand.master.core.offers import Offers
from evenhand.master.core.records import FrameworkRecord, WatchedWait
from evenhand.master.core.wording import wish
from evenhand.model.reasons import ReasonKind, Waiting

ENTRIES_PER_FRAMEWORK = 100
_REST_SECONDS = 0.5
# A step takes about a microsecond, so this keeps the watching to a fiftieth of the master's time.
_REST_SECONDS_PER_STEP = 0.00005
_STEPS_PER_LOOK = 10_000
_STEPS_PER_FRAMEWORK = 5


class ReasonWatch:
    def __init__(self, cluster: Cluster, offers: Offers) -> None:
        self._cluster = cluster
        self._offers = offers
        self._watched: OrderedDict[FrameworkRecord, None] = OrderedDict()
        self._rest_seconds = _REST_SECONDS
        self.is_resting = True

    def watch(self, framework: FrameworkRecord) -> None:
        self._watched[framework] = None
        self.stir()

    def stir(self) -> None:
        """Something may have changed."""
        if self.is_resting and self._watched:
            self.is_resting = False
            self._plan_look()

    def _look(self) -> None:
        inquiry: Inquiry | None = None
        steps, is_done = 0, True
        for _ in range(len(self._watched)):
            if steps > _STEPS_PER_LOOK:
                is_done = False
                break
            framework, _ = self._watched.popitem(last=False)
            new, known = self._open_entries(framework)
            for entry in known:
                inquiry = inquiry or Inquiry(self._cluster, self._offers)
                steps -= inquiry.steps
                self._tell(framework, entry, inquiry.explain(entry))
                steps += inquiry.steps
            if new or known:
                self._watched[framework] = None
            steps += _STEPS_PER_FRAMEWORK
            is_done = is_done and not new
        self._rest_seconds = max(_REST_SECONDS, _REST_SECONDS_PER_STEP * (inquiry.steps if inquiry else 0))
        self.is_resting = is_done
        if not is_done:
            self._plan_look()

    def _plan_look(self) -> None:
        self._cluster.wake_at(self._cluster.now + self._rest_seconds, ReasonWatch._look, self)

    def _open_entries(self, framework: FrameworkRecord) -> tuple[list[Entry], list[Entry]]:
        """Those that are newly open, and those that were at the last look too."""
        entries = self._cluster.allocator.open_entries(framework.id) if framework.link else ()
        declared = itertools.islice((entry for entry in entries if entry.demand), ENTRIES_PER_FRAMEWORK)
        by_key, before = {key_of(entry): entry for entry in declared}, framework.waits
        since = self._cluster.now if framework.asked_at is None else framework.asked_at
        framework.waits = {key: before.get(key) or WatchedWait(since) for key in by_key}
        new = [entry for key, entry in by_key.items() if key not in before]
        return new, [entry for key, entry in by_key.items() if key in before]

    def _tell(self, framework: FrameworkRecord, entry: Entry, waiting: Waiting) -> None:
        watched, first = framework.waits[key_of(entry)], waiting.reasons[0]
        watched.latest = waiting
        # Without the figures that move with every task.
        causes = [each for each in waiting.reasons if each.kind is not ReasonKind.FAIR_SHARE]
        gist = [(each.kind, each.role, each.resource, each.constraint) for each in causes]
        if gist != watched.told and first.kind is not ReasonKind.READY:
            watched.told = gist
            self._cluster.tell_framework(framework.link, waiting)
            cause = " ".join(filter(None, (first.kind.value.replace("_", " "), first.role, first.constraint)))
            message = f"{framework} waits for {wish(waiting.demand)}: {cause}"
            details = {"reason": first.kind.value, "demand_id": key_of(entry)[1], "summary": waiting.summary}
            self._cluster.record("request.waiting", message, framework, details, role=waiting.role)
