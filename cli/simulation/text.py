"""A comparison as tables."""

from evenhand.cli.output.tables import print_table
from evenhand.cli.output.text import say
from evenhand.model.phrases import percent
from evenhand.simulator.report import words
from evenhand.simulator.simulation.figures import Comparison


def print_comparison(comparison: Comparison) -> None:
    names = [run.policy.name for run in comparison.runs]
    say(words.heading(comparison))
    say()
    print_table(["", *names], words.summary_rows(comparison), right=names)
    say()
    headers = [header.upper() for header in words.ROLE_HEADERS]
    print_table(
        headers, words.role_rows(comparison), right=headers[2:-1], optional=("RUN", "NEVER", "EVICTED"), clip_last=True
    )
    if causes := [[cause, *map(percent, parts)] for cause, parts in words.main_causes(comparison)]:
        say()
        print_table(["WHY TASKS WAITED", *names], causes, right=names)
    if remarks := [*words.never_started(comparison), *comparison.workload.notes]:
        say()
        for remark in remarks:
            say(remark)
