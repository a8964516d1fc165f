import json
from decimal import Decimal

from tests.waiting import wait_until


def settings(user):
    return {role["name"]: (role["weight"], role["guarantee"], role["limit"]) for role in user.json("role", "list")}


def test_set_keeps_what_is_not_given_and_none_clears(user):
    flags = ["--weight", 2.5, "--limit", "cpus:4.1", "--limit", "gpus:0", "--guarantee", "mem:1Gi"]
    assert user.output("role", "set", "eng", *flags) == (
        "added eng: weight 2.5, guarantee mem:1024, limit cpus:4.1;gpus:0\n"
    )
    assert settings(user)["eng"] == (2.5, {"mem": 1024}, {"cpus": Decimal("4.1"), "gpus": 0})
    assert user.output("role", "set", "eng", "--limit", "none") == "changed eng: limit cpus:4.1;gpus:0 -> none\n"
    assert settings(user)["eng"] == (2.5, {"mem": 1024}, {})
    assert user.output("role", "delete", "eng") == "dropped eng\n"
    assert "eng" in user.error("role", "delete", "eng", status=1)


def test_member_and_time_limits_are_set_changed_and_lifted(user):
    flags = ["--member-limit", "cpus:4;gpus:1", "--default-time-limit", "90m", "--max-time-limit", "7200s"]
    assert user.output("role", "set", "eng", *flags) == (
        "added eng: weight 1, member_limit cpus:4;gpus:1, default_time_limit 1h30m, max_time_limit 2h\n"
    )
    assert "--max-time-limit: 1h is below eng's default" in user.error("role", "set", "eng", "--max-time-limit", "1h")
    assert "--default-time-limit: 3h is above" in user.error("role", "set", "eng", "--default-time-limit", "3h")
    assert "--max-time-limit: '' is not a time" in user.error("role", "set", "eng", "--max-time-limit", "")
    assert "member limit of eng names 'cups'" in user.error("role", "set", "eng", "--member-limit", "cups:1", status=1)
    flags = ["--member-limit", "gpus:none", "--max-time-limit", "none"]
    moves = "eng: member_limit cpus:4;gpus:1 -> cpus:4, max_time_limit 2h -> none"
    assert user.output("role", "set", "eng", *flags, "--dry-run").startswith(f"would change {moves}\n")
    assert user.output("role", "set", "eng", *flags) == f"changed {moves}\n"
    assert user.json("events", "eng", "--kind", "role")[-1]["details"] == {
        "member_limit_before": "cpus:4;gpus:1",
        "member_limit_after": "cpus:4",
        "max_time_limit_before": "2h",
        "max_time_limit_after": "",
    }


def test_files_of_other_systems_leave_member_and_time_limits_alone(user):
    user.ask(lambda each: each.set_role("eng", member_limit="cpus:1", default_time_limit="1h", max_time_limit="2h"))
    before = user.output("role", "export")
    for text in (
        '[{"role": "eng", "weight": 3}]',
        '[{"role": "other", "weight": 3}]',
        "partitions: [{name: default, queues: [{name: eng, resources: {max: {vcore: 4}}}]}]",
        "partitions: [{name: default, queues: [{name: other}]}]",
    ):
        (user.home / "imported").write_text(text)
        assert user.run("role", "apply", "imported", "--prune").returncode == 0
    assert user.output("role", "export").startswith(before)


def test_an_empty_limit_does_not_clear_one(shell):
    assert "--limit: is empty" in shell.error("role", "set", "eng", "--limit", "")


def test_set_changes_only_the_resources_that_it_names(user):
    user.output("role", "set", "eng", "--limit", "cpus:8;gpus:0", "--guarantee", "mem:1Gi")
    flags = ["--limit", "cpus:2", "--guarantee", "cpus:1"]
    moves = "eng: guarantee mem:1024 -> cpus:1;mem:1024, limit cpus:8;gpus:0 -> cpus:2;gpus:0"
    assert user.output("role", "set", "eng", *flags, "--dry-run").startswith(f"would change {moves}\n")
    assert user.output("role", "set", "eng", *flags) == f"changed {moves}\n"
    user.output("role", "set", "eng", "--limit", "gpus:none", "--guarantee", "none;cpus:2")
    assert settings(user)["eng"] == (1, {"cpus": 2}, {"cpus": 2})


def test_a_resource_that_no_agent_has_is_refused_unless_forced(user):
    user.output("role", "set", "eng", "--limit", "cpus:8")
    file = user.home / "roles.toml"
    file.write_text('[roles.eng]\nlimit = "cups:10"')
    for command in (["set", "eng", "--limit", "cups:10"], ["apply", file], ["apply", file, "--dry-run"]):
        error = user.error("role", *command, status=1)
        assert "did you mean cpus?" in error and "--force" in error
    result = user.run("role", "set", "eng", "--limit", "fpga:4", "--force")
    assert result.returncode == 0 and "'fpga'" in result.stderr
    assert settings(user)["eng"] == (1, {}, {"cpus": 8, "fpga": 4})


def test_list_shows_a_parents_limit_at_work(user):
    user.output("role", "set", "eng", "--weight", 3, "--limit", "cpus:2", "--guarantee", "cpus:1")
    user.output("role", "set", "eng", "--member-limit", "cpus:3", "--max-time-limit", "90m")
    user.output("role", "set", "idle", "--default-time-limit", "1h")
    user.start("run", "--role", "eng/[b]web", "--mem", 128, "--count", 5, "sleep", 300)
    wait_until(lambda: any(role["used"].get("cpus") == 2 for role in user.json("role", "list")))
    assert user.output("role", "list").replace("<1%", " 0%").splitlines() == [
        "ROLE          WEIGHT  SCALED  USAGE  SHARE  ENTITLED  DEFAULT-TIME  MAX-TIME",
        "eng                3       3     0%    25%      100%             -     1h30m",
        "  eng/[b]web       1       1     0%    25%      100%             -         -",
        "idle               1       1     0%     0%        0%            1h         -",
        "",
        "ROLE                GUARANTEE  LIMIT  PER-MEMBER   USED  OFFERED  WAITING",
        "eng           cpus          1      2           3      2        -        3",
        "              mem           -      -           -  256Mi        -    384Mi",
        "  eng/[b]web  cpus          -      -           -      2        -        3",
        "              mem           -      -           -  256Mi        -    384Mi",
    ]
    listed = user.json("role", "list")[0]
    assert 0 <= listed.pop("usage") < 0.001 and abs(listed.pop("scaled_weight") - 3) < 0.01
    assert listed == {
        "name": "eng",
        "weight": 3,
        "guarantee": {"cpus": 1},
        "limit": {"cpus": 2},
        "member_limit": {"cpus": 3},
        "default_time_limit_seconds": None,
        "max_time_limit_seconds": 5400,
        "configured": True,
        "used": {"cpus": 2, "mem": 256},
        "offered": {},
        "reserved": {},
        "waiting": {"cpus": 3, "mem": 384},
        "waiting_tasks": 3,
        "share": 0.25,
        "entitlement": 1,
        "frameworks": 0,
        "agents_awaited": False,
    }
    assert "--force" in user.error("role", "set", "eng", "--limit", "cpus:1", status=1)
    assert "changed eng" in user.output("role", "set", "eng", "--limit", "cpus:1", "--force")


def test_apply_leaves_other_roles_alone_unless_it_prunes(user):
    file = user.home / "roles.toml"
    file.write_text('[roles.eng]\nweight = 2\nlimit = "cpus:4"\n[roles.old]\nweight = 5\n[roles.same]')
    user.output("role", "apply", file)
    file.write_text('[roles.eng]\nweight = 3\n[roles."eng/web"]\nlimit = { mem = "1Gi" }\n[roles.same]')
    assert user.json("role", "apply", file, "--dry-run")["kept"] == ["old"]
    assert user.output("role", "apply", file).splitlines() == [
        "changed eng: weight 2 -> 3, limit cpus:4 -> none",
        "added eng/web: weight 1, limit mem:1024",
        "kept old, which the file does not name: weight 5",
        "to drop the roles that the file does not name, add --prune",
    ]
    assert user.output("role", "apply", file, "--prune") == "dropped old: had weight 5\n"
    assert settings(user) == {"eng": (3, {}, {}), "eng/web": (1, {}, {"mem": 1024}), "same": (1, {}, {})}


def test_pruning_by_a_file_of_weights_leaves_limits_alone(user):
    user.ask(lambda operator: operator.set_role("old", weight=5, limit="gpus:0"))
    (user.home / "weights.json").write_text('[{"role": "eng", "weight": 3}]')
    assert user.run("role", "apply", "weights.json", "--prune").returncode == 0
    assert settings(user) == {"eng": (3, {}, {}), "old": (1, {}, {"gpus": 0})}


def test_a_refused_or_empty_file_changes_nothing(user):
    user.output("role", "set", "kept", "--weight", 2)
    file = user.home / "roles.toml"
    file.write_text('[roles.fine]\n[roles.eng]\nlimit = "cpus:1"\n[roles."eng/web"]\nguarantee = "cpus:2"')
    assert "guarantees under eng" in user.error("role", "apply", file, status=1)
    file.write_text("")
    assert "names no role" in user.error("role", "apply", file)
    assert settings(user) == {"kept": (2, {}, {})}


def test_an_export_applies_as_no_change_in_any_locale(user):
    name = "é\"q'\\.#[x]=/日本"
    user.output("role", "set", name, "--weight", 1 / 3, "--limit", "mem:500M;gpus:0")
    user.output("role", "set", name, "--member-limit", "mem:1G", "--default-time-limit", 0.5, "--max-time-limit", "36h")
    assert list(user.json("role", "export")["roles"]) == [name]
    user.env["PYTHONIOENCODING"] = "ascii"
    (user.home / "roles.toml").write_text(user.output("role", "export", own_process=True), encoding="utf-8")
    assert user.output("role", "apply", "roles.toml", own_process=True) == "nothing changed\n"
    assert "\\u65e5" in user.output("role", "list", own_process=True)


def test_a_dry_run_says_what_would_happen_and_changes_nothing(user):
    user.output("role", "set", "eng", "--limit", "cpus:0")
    user.start("run", "--name", "build", "--role", "eng", "--count", 3, "sleep", 300)
    wait_until(lambda: user.json("role", "list")[0]["waiting_tasks"] == 3)
    file = user.home / "roles.toml"
    file.write_text('[roles.eng]\nlimit = "cpus:2"\n[roles.ops]')
    assert user.output("role", "apply", file, "--dry-run").splitlines() == [
        "would change eng: limit cpus:0 -> cpus:2",
        "would add ops: weight 1",
        "would start fitting:",
        "  Framework 'build' in role eng would be offered room for 2 tasks of 1 cpu and 1Gi mem; "
        "then role eng is at its limit (2 of 2 cpus).",
    ]
    file.write_text('[{"role": "eng", "weight": 3}]')
    [role] = json.loads(user.run("role", "apply", file, "--dry-run", "--json").stdout)["roles"]
    assert (role["name"], role["before"]["weight"], role["after"]["weight"]) == ("eng", 1, 3)
    [effect] = user.json("role", "set", "eng", "--limit", "none", "--dry-run")["starting"]
    assert (effect["effect"], effect["tasks"], effect["amounts"]) == ("offered", 3, {"cpus": 3, "mem": 3072})
    assert settings(user) == {"eng": (1, {}, {"cpus": 0})}


def test_json_is_only_for_a_dry_run(shell):
    assert "--json: needs --dry-run" in shell.error("role", "set", "eng", "--json")
