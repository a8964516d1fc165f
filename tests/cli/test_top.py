import signal

import pytest

from evenhand.cli.top.snapshot import Snapshot
from evenhand.cli.top.view import TopView
from evenhand.model import (
    ClusterStatus,
    Demand,
    Explanation,
    Reason,
    ReasonKind,
    Resources,
    RolePolicy,
    RoleStatus,
    SubjectKind,
    Waiting,
)
from tests.cli.shell import finish
from tests.cli.terminal import Terminal
from tests.waiting import wait_until

CLUSTER = ClusterStatus("", 1, 1, 1, 0, {"cpus": 100_000, "mem": 1024_000}, {}, {}, 0)


def role(name, used=(), offered=(), limit=()):
    policy = RolePolicy(limit=dict(limit))
    return RoleStatus(name, policy, True, dict(used), dict(offered), {}, {}, 0, 0.1 * bool(used), 0.5, 0)


def drawn(roles, entries=0, width=80, height=24):
    reason = Reason(ReasonKind.LIMIT, message="\x1b[2J[red] and much more" * 5)
    waiting = [Waiting("f", "*", Demand("d", Resources.of(cpus=1), 1), [reason])] * entries
    snapshot = Snapshot(0, CLUSTER, roles, Explanation(SubjectKind.CLUSTER, "", "", "", (), waiting))
    return [line.plain for line in TopView(width, height, ascii_only=True).lines(snapshot)]


def test_a_bar_shows_the_fullest_resource_against_the_limit_or_the_cluster():
    limited = role("a", {"cpus": 4000, "mem": 1000}, {"cpus": 2000}, {"cpus": 8000})
    first, second = drawn([limited, role("b", {"cpus": 1000, "mem": 256_000})], width=200)[3:5]
    assert f" {'#' * 20}{'+' * 10}{'.' * 10}  4+2 of limit 8 cpus " in first
    assert f" {'#' * 10}{'.' * 30}  256Mi of 1Gi mem " in second


@pytest.mark.parametrize("height", [10, 24, 25])
def test_what_does_not_fit_is_counted_and_idle_roles_go_first(height):
    roles = [*(role(f"idle-{number}") for number in range(49)), role("used", {"cpus": 1000})]
    lines = drawn(roles, entries=30, height=height)
    shown_roles, shown_entries = sum(" of 100 cpus" in line for line in lines), sum("[red]" in line for line in lines)
    assert height - 1 <= len(lines) <= height and any(line.startswith("used") for line in lines)
    assert f"and {50 - shown_roles} more roles" in str(lines)
    assert lines[-1].startswith(f"{30 - shown_entries} more entries") and shown_entries
    assert all(map(str.isprintable, lines))


def test_it_stays_live_outlasts_the_master_and_restores_the_terminal(shell):
    master = shell.master("--no-http")
    run = shell.start("run", "--role", "eng/web", "--name", "[bold]x", "true")
    with Terminal(shell, rows=12, columns=60) as terminal:
        mode, top = terminal.mode, terminal.start("top", "--interval", 0.1)
        screen = terminal.screen_with("The cluster has no agents.")
        assert len(screen) <= 12 and max(map(len, screen)) <= 60 and "'[bold]x' in role eng/web" in str(screen)
        assert terminal.mode != mode

        piped = shell.output("top")
        assert "  eng/web " in piped and "The cluster has no agents." in piped and "\x1b" not in piped

        master.send_signal(signal.SIGINT)
        assert "eng/web" in str(terminal.screen_with("Not up to date"))
        terminal.type("q")
        wait_until(lambda: "\x1b[?1049l" in terminal.output)
        result = finish(top)
        assert (result.returncode, result.stderr, terminal.mode) == (0, "", mode)
    # Asked nicely, it would wait for the master.
    run.kill()


def test_ctrl_c_restores_the_terminal(user):
    with Terminal(user) as terminal:
        mode, top = terminal.mode, terminal.start("top", "--interval", 3600)
        wait_until(lambda: "Nothing is waiting." in terminal.output)
        top.send_signal(signal.SIGINT)
        assert (finish(top).returncode, terminal.mode) == (0, mode) and "\x1b[?1049l" in terminal.output


def test_json_has_the_objects_of_the_list_commands(user):
    user.ask(lambda operator: operator.set_role("eng/web", limit="cpus:1"))
    snapshot = user.json("top")
    assert (snapshot["agents"], snapshot["total"]["cpus"], snapshot["waiting"], snapshot["holds"]) == (2, 8, [], [])
    roles = user.json("role", "list")
    for earlier, later in zip(snapshot["roles"], roles, strict=True):
        # Past use fades between the two calls.
        assert float(earlier.pop("usage")) == pytest.approx(float(later.pop("usage")), rel=1e-3)
    assert snapshot["roles"] == roles
