"""The rules that `run`, jobs and Dask share."""

import dataclasses

import pytest

from evenhand.frameworks.attempts import (
    MAX_LOSSES,
    AttemptHistory,
    Blame,
    Ending,
    RetryPolicy,
    TaskTemplate,
    Verdict,
    first_cause,
)
from evenhand.model import EvenhandError, HealthCheck, TaskOptions, TaskReason, TaskState, TaskUpdate

ONE_RETRY, LASTING = RetryPolicy(retries=1), RetryPolicy(keeps_running=True, steady_seconds=60)


def ending(state, reason="none", message="why", **more):
    return Ending.of(TaskUpdate("t", TaskState(state), reason=TaskReason(reason), message=message, **more), "a0")


def verdicts(endings, policy, ran_seconds=1):
    history = AttemptHistory()
    return history, [history.count_launch() and history.judge(each, policy, 0, ran_seconds) for each in endings]


@pytest.mark.parametrize(
    ("end", "blame", "words", "verdict"),
    [
        (ending("finished", "exited", exit_code=0), Blame.TASK, "exited with 0", Verdict.DONE),
        (ending("failed", "exited", exit_code=3), Blame.TASK, "exited with 3", Verdict.FAILED),
        (ending("failed", "signaled", signal=9), Blame.TASK, "was ended by signal 9", Verdict.FAILED),
        (ending("failed", "time_limit", ""), Blame.TASK, "passed its time limit", Verdict.FAILED),
        (ending("error", "time_limit"), Blame.TASK, "could not start: why", Verdict.FAILED),
        (ending("error", "does_not_fit"), Blame.TASK, "could not start: why", Verdict.FAILED),
        (ending("failed", "supervisor_lost"), Blame.MACHINE, "was lost: why", Verdict.AGAIN),
        (ending("failed", "user_refused"), Blame.MACHINE, "could not start: why", Verdict.AGAIN),
        (ending("gone", "agent_removed", ""), Blame.CLUSTER, "was lost: agent removed", Verdict.AGAIN),
        (ending("dropped", "offer_gone"), Blame.CLUSTER, "was dropped: why", Verdict.AGAIN),
        (ending("killed", "evicted", ""), Blame.CLUSTER, "was evicted", Verdict.AGAIN),
        (ending("killed", "killed_by_operator"), Blame.PERSON, "was killed by an operator", Verdict.KILLED),
    ],
)
def test_whose_doing_an_ending_is_and_what_follows_without_retries(end, blame, words, verdict):
    assert (end.blame, end.words, verdicts([end], RetryPolicy())[1]) == (blame, words, [verdict])
    assert verdicts([end], LASTING)[1] == [Verdict.AGAIN]


def test_only_the_tasks_own_doing_spends_a_retry():
    for state in (state for state in TaskState if state.is_terminal and state is not TaskState.FINISHED):
        for end in (ending(state.value, reason.value) for reason in TaskReason):
            assert verdicts([end], ONE_RETRY)[0].failures == (end.blame is Blame.TASK)


@pytest.mark.parametrize(
    ("attempts", "order"), [(["10"], "01"), (["1", "0"], "10"), (["01", "20"], "120"), (["0", "0", "1"], "10")]
)
def test_the_gpus_that_it_failed_on_most_often_and_then_most_lately_are_avoided_last(attempts, order):
    history, _ = verdicts([Ending("t", "a0", "failed", gpus=tuple(gpus)) for gpus in attempts], LASTING)
    assert "".join(each.gpu_id for each in history.avoided_gpus) == order


def test_losses_are_bounded_but_evictions_and_drops_are_not():
    assert verdicts([ending("gone")] * MAX_LOSSES, ONE_RETRY)[1][-2:] == [Verdict.AGAIN, Verdict.FAILED]
    history, all_verdicts = verdicts([ending("killed", "evicted"), ending("dropped")] * 50, ONE_RETRY)
    assert (set(all_verdicts), history.launches, history.not_before) == ({Verdict.AGAIN}, 50, 0)


@pytest.mark.parametrize(("ran_seconds", "delay"), [(59, 4), (60, 0)])
def test_what_keeps_running_is_delayed_only_while_it_flaps(ran_seconds, delay):
    assert verdicts([ending("finished")] * 3, LASTING, ran_seconds)[0].not_before == delay


def test_a_template_passes_every_option_on_to_its_tasks():
    options = TaskOptions(ports=2, env={"A": "b"}, cwd="/x", grace_seconds=1, health=HealthCheck("true"))
    task = TaskTemplate("name", "true", **options.options()).task("t", index=1, attempt=2, count=3)
    identity = {"EVENHAND_TASK_INDEX": "1", "EVENHAND_TASK_ATTEMPT": "2", "EVENHAND_TASK_COUNT": "3"}
    assert task.options() == dataclasses.replace(options, env={"A": "b"} | identity).options()


CRASHED, STOPPED = ending("failed", "exited", exit_code=1), ending("killed", "gang_broken")
FINISHED, LOST = ending("finished", "exited", exit_code=0), ending("gone", "agent_removed")


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ([FINISHED], STOPPED),
        ([FINISHED, STOPPED, ending("killed", "killed_by_framework")], CRASHED),
        ([STOPPED, CRASHED], ending("failed", "out_of_memory")),
        ([STOPPED, CRASHED], ending("failed", "time_limit")),
        ([STOPPED, CRASHED], LOST),
        ([STOPPED, CRASHED], ending("killed", "evicted")),
        ([CRASHED, LOST], ending("killed", "killed_by_operator")),
        ([ending("dropped", "gang_broken")], ending("error", "does_not_fit")),
    ],
)
def test_a_gang_is_judged_by_the_cause_even_if_its_effects_come_first(others, cause):
    assert first_cause([*others, cause]) == first_cause([cause, *others]) == cause


def test_of_two_failures_in_a_gang_the_earlier_counts():
    assert first_cause([CRASHED, ending("failed", "exited", exit_code=2)]) == CRASHED


def test_a_gang_books_a_port_to_meet_at_and_keeps_its_own_variables():
    template = TaskTemplate("t", "true", ports=2, gang=True, per_agent=4, same="rack", env={"RANK": "7"})
    demand = template.demand("entry", 8)
    assert (demand.gang, demand.count, demand.per_agent, demand.same) == (True, 8, 4, "rack")
    assert demand.ports == template.task("t-0", index=0, attempt=1).ports == 3
    template.check_variables()
    with pytest.raises(EvenhandError, match="EVENHAND_GANG_RANK"):
        dataclasses.replace(template, env={"EVENHAND_GANG_RANK": "7"}).check_variables()
