from collections import Counter

import pytest

from evenhand.agent.core import AgentCore
from evenhand.allocator import Allocator
from evenhand.master.core.frameworks import Frameworks
from evenhand.master.core.journal import Journal
from evenhand.master.core.reconciliation import Reconciliation
from evenhand.model.terms import Term
from tests.simulation.run import run_seed

SEEDS = 300
# Each batch must reach these, or the faults no longer land where they should.
PATHS = [
    "adoption",
    "agent crash between effects",
    "ended while its agent was down",
    "duplicate",
    "failed write",
    "fenced write",
    "grant under a limit",
    "acknowledged change",
    "refused change",
    "replacement",
    "larger replacement",
    "verdict",
    "KILLED REPLACED",
    "DROPPED NOTHING_TO_REPLACE",
    "DROPPED AGENT_LOST_TASK",
    "UNKNOWN AGENT_AWAITED",
    "UNREACHABLE AGENT_UNREACHABLE",
]


@pytest.mark.parametrize("first", range(0, SEEDS, 50))
def test_seeds(first):
    seen = sum(map(run_seed, range(first, first + 50)), Counter())
    assert [path for path in PATHS if not seen[path]] == []


def test_a_seed_always_takes_the_same_course(capsys):
    traces = []
    for seed in (7, 7, 8):
        run_seed(seed, trace=True)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1] != traces[2]


def acknowledge_before_storing(journal):
    writes, journal._writes = journal._writes, []
    for write in writes:
        if write.subject == "role/":
            journal.settle(write)
    return [write for write in writes if write.subject != "role/"]


def nothing(*_):
    pass


@pytest.mark.parametrize(
    ("kind", "name", "sabotage", "words"),
    [
        (Allocator, "release", nothing, "not conserved"),
        (Allocator, "set_usage_known", nothing, "past its limit"),
        (AgentCore, "knows", lambda *_: False, "started twice"),
        (Term, "precedes", lambda *_: False, "started twice|came after|another stream has subscribed"),
        (Journal, "take_writes", acknowledge_before_storing, "the store has"),
        (Frameworks, "_fail_over_in_vain", nothing, "work is stuck"),
        (Reconciliation, "agent_changed", nothing, "work is stuck"),
    ],
)
def test_it_finds_a_planted_bug(monkeypatch, kind, name, sabotage, words):
    monkeypatch.setattr(kind, name, sabotage)
    with pytest.raises(AssertionError, match=words):
        for seed in range(SEEDS):
            run_seed(seed)
