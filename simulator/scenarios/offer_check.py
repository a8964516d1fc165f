"""Compares a cycle's offers with the ones that a scenario expects."""

from collections import Counter
from collections.abc import Sequence

from evenhand.allocator import Grant
from evenhand.model.resources import NOTHING, Resources, assemble
from evenhand.simulator.scenarios.file_format import ExpectedOffer

# Framework, role and where (an agent, or a number of agents), to the sum of what is offered.
_Rows = dict[tuple[str, str, str], Resources]
_Offer = tuple[str, str, str, Resources]


def describe_difference(expected: Sequence[ExpectedOffer], grants: Sequence[Grant], *, totals: bool) -> str | None:
    wanted = [(row.framework, row.role, row.agent or "", row.everything) for row in expected]
    made = [(grant.framework_id, grant.role, grant.agent_id, grant.resources) for grant in grants]
    if totals:
        counts: Counter[tuple[str, str]] = Counter()
        for row in expected:
            counts[row.framework, row.role] += row.agents or 0
        wanted = _over_agents(wanted, counts)
        made = _over_agents(made, Counter(place[:2] for place in {offer[:3] for offer in made}))
    wanted_rows, made_rows = _added_up(wanted), _added_up(made)
    if wanted_rows == made_rows:
        return None
    lines = ["the offers differ (rows marked ! are not in the other list)"]
    return "\n".join(
        [*lines, "  expected:", *_listed(wanted_rows, made_rows), "  actual:", *_listed(made_rows, wanted_rows)]
    )


def _over_agents(offers: Sequence[_Offer], counts: Counter[tuple[str, str]]) -> list[_Offer]:
    return [
        (framework, role, f"{counts[framework, role]} agent(s)", _amounts_of(resources))
        for framework, role, _, resources in offers
    ]


def _amounts_of(resources: Resources) -> Resources:
    reserved = {role: _amounts_of(part) for role, part in resources.reserved.items() if part.scalars}
    return assemble(dict(resources.scalars), {}, {}, reserved)


def _added_up(offers: Sequence[_Offer]) -> _Rows:
    rows: _Rows = {}
    for framework, role, where, resources in offers:
        rows[framework, role, where] = rows.get((framework, role, where), NOTHING) + resources
    return rows


def _listed(rows: _Rows, others: _Rows) -> list[str]:
    return [
        f"  {' ' if others.get(key) == rows[key] else '!'} {key[0]} in {key[1]} on {key[2]}: {rows[key] or 'nothing'}"
        for key in sorted(rows)
    ] or ["    no offers"]
