import json
import textwrap

import pytest

from evenhand.cli.files.role_file import read_role_file
from evenhand.cli.files.role_imports import yaml_nodes
from evenhand.model import format_amounts
from tests.model.refusals import refusal

QUEUES = """partitions:
  - name: default
    placementrules: [{name: tag, value: namespace}]
    queues:
      - name: root
        submitacl: '*'
        queues:
          - name: vision
            resources:
              guaranteed: &floor {vcore: 64, memory: 512Gi, nvidia.com/gpu: 16}
              max: {vcore: 128000m, memory: 1T, pods: 50}
            limits: [{users: [sue], maxapplications: 2}]
            queues:
              - name: no
                resources: {max: {<<: *floor, vcore: 010}}
"""
CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\ndata:\n  queues.yaml: |\n" + textwrap.indent(QUEUES, "    ")
CPUS = {"name": "cpus", "type": "SCALAR", "scalar": {"value": 2}, "role": "*"}
OLD = {"role": "dev", "guarantee": [CPUS, CPUS]}
CONFIG = {
    "role": "dev",
    "guarantees": {"cpus": {"value": 4}},
    "limits": {"mem": {"value": "2048"}, "gpus": {"value": 0}},
}
WEIGHTS = [{"role": "a/b", "weight": 2.5}]
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        file = tmp_path / "saved"
        file.write_text(content if isinstance(content, str) else json.dumps(content), encoding=encoding)
        return read_role_file(file)

    return read


def settings(file):
    def text(amounts):
        return None if amounts is None else format_amounts(amounts)

    return {each.name: (each.weight, text(each.guarantee), text(each.limit)) for each in file.changes}


def queues(*entries):
    return f"partitions:\n- queues: [{', '.join(entries)}]"


def capped(quantities):
    return queues(f"{{name: q, resources: {{max: {{{quantities}}}}}}}")


def limited(**limits):
    return {"quota_configs": [{"role": "dev", "limits": {name: {"value": each} for name, each in limits.items()}}]}


NEW_QUOTA = {"dev": (None, "cpus:4", "mem:2048;gpus:0")}
OLD_QUOTA = {"dev": (None, "cpus:4", "cpus:4")}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"type": "GET_QUOTA", "get_quota": {"status": {"infos": [OLD], "configs": [CONFIG]}}}, NEW_QUOTA),
        ({"type": "UPDATE_QUOTA", "update_quota": {"quota_configs": CONFIG}}, NEW_QUOTA),
        ({"type": "GET_QUOTA", "get_quota": {"status": {"infos": [OLD]}}}, OLD_QUOTA),
        ({"type": "SET_QUOTA", "set_quota": {"quota_request": OLD}}, OLD_QUOTA),
        ({"infos": [OLD]}, OLD_QUOTA),
        (OLD, OLD_QUOTA),
        ({"type": "GET_QUOTA", "get_quota": {"status": {}}}, {}),
        ({"type": "GET_WEIGHTS", "get_weights": {"weight_infos": WEIGHTS}}, {"a/b": (2.5, None, None)}),
        ({"type": "UPDATE_WEIGHTS", "update_weights": {"weight_infos": WEIGHTS}}, {"a/b": (2.5, None, None)}),
        (WEIGHTS, {"a/b": (2.5, None, None)}),
        (limited(cpu=1.5123, memory=1024), {"dev": (None, "", "cpus:1.512;mem:1024")}),
    ],
)
def test_each_form_of_mesos_sets_only_what_it_is_about(read, document, expected):
    assert settings(read(document)) == settings(read(document, "utf-16")) == expected


def test_what_mesos_said_beyond_quota_is_listed(read):
    assert read(OLD | {"force": True, "principal": "ops"}).dropped == [
        "force: only the flag --force forces a change",
        "the top level: the key 'principal'",
    ]


@pytest.mark.parametrize(
    "text",
    [
        QUEUES,
        "# ours\n---\nkind: Namespace\n---\n" + CONFIG_MAP.replace("\n", "\r\n"),
        json.dumps({"kind": "List", "items": [{"kind": "ConfigMap", "data": {"queues.yaml": QUEUES}}]}, indent="\t"),
    ],
    ids=["bare", "config map", "json"],
)
def test_queues_become_roles_and_the_rest_is_listed(read, text):
    file = read(text)
    assert settings(file) == {
        "vision": (None, "cpus:64;mem:524288;gpus:16", "cpus:128;mem:953674.316"),
        "vision/no": (None, "", "cpus:10;mem:524288;gpus:16"),
    }
    assert [each.partition(" (")[0] for each in file.dropped] == [
        "the partition: placementrules",
        "queue root: submitacl",
        "queue root.vision: limits",
        "queue root.vision, max: pods",
    ]


@pytest.mark.parametrize(
    ("quantities", "limit", "note"),
    [
        ("vcore: 500m, memory: 3Mi", "cpus:0.5;mem:3", ""),
        ("vcore: ' 25  k ', ephemeral-storage: 1Gi", "cpus:25000;disk:1024", ""),
        ("memory: 1073741824, fpga: 2", "mem:1024;fpga:2", ""),
        ("memory: 1024", "mem:0.001", "is in bytes"),
        ("cpu: 4", "cpus:4", "cpu is read as vcore"),
    ],
)
def test_yunikorn_quantities(read, quantities, limit, note):
    file = read(capped(quantities))
    assert settings(file) == {"q": (None, "", limit)}
    assert note in "".join(file.notes) and bool(note) == bool(file.notes)


def test_children_that_fill_their_parent_exactly_fit_after_rounding(read):
    children = ", ".join(f"{{name: c{n}, resources: {{guaranteed: {{memory: 2G}}}}}}" for n in range(10))
    assert len(read(queues(f"{{name: p, resources: {{max: {{memory: 20G}}}}, queues: [{children}]}}")).changes) == 11


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((capped(f"vcore: {bad}"), "queue root.q, max.vcore: ") for bad in ("0.5", "1e3", "-1", "5K", "1_0", "")),
        *((capped(f"memory: {bad}"), "line 2, queue root.q") for bad in ("1.5Gi", "1GB", "500m", "1000E", "100")),
        (capped("mem: 1024"), "its unit is unknown: write memory"),
        (capped("cpu: 1, vcore: 1"), "a second amount of cpus"),
        (capped("vcore: 1, vcore: 2"), "'vcore' is given twice"),
        (queues("{name: root, resources: {max: {vcore: 1}}}"), "cannot have resources"),
        (queues("{name: Dev}", "{name: dev}"), "listed twice, once as 'Dev'"),
        (queues("{name: a.b}"), "'a.b' is not a name"),
        (queues("{name: -a}"), "no part may start with '-'"),
        (QUEUES.replace("010", "200"), "line 14, queue root.vision.no: its max, 200 of vcore, is above"),
        (QUEUES.replace("128000m", "1"), "its guarantee, 64 of vcore, is above the max, 1"),
        (CONFIG_MAP.replace("guaranteed", "guarantee"), "line 14, queue root.vision, resources: 'guarantee' is not"),
        (QUEUES + "---\n" + QUEUES, "a second configuration"),
        ("partitions: [{name: a}, {name: b}]", "one called default"),
        ("kind: ConfigMap", "names no queue"),
        ("partitions:\n\t- a", "line 2: this is not valid YAML"),
        ("partitions: !!python/name:os.getcwd", "is not supported"),
        ("partitions: &a [*a]", "an alias holds itself"),
        ("partitions: " + "[" * 500, "nested too deeply"),
        (limited(mem="8GB"), "quota_configs[0].limits.mem.value: must be a number without a unit"),
        *((limited(cpus=bad), "limits.cpus.value") for bad in ("500m", -1, float("nan"), True, None, 0.0001, 1e13)),
        (limited(ports=5), "no quota on ports"),
        (limited(cpu=1, cpus=2), "given twice"),
        ({"configs": [{"role": "dev", "limit": {}}]}, "did you mean limits?"),
        ({"configs": [CONFIG, CONFIG]}, "configs[1].role: 'dev' is listed twice"),
        ({"configs": [CONFIG | {"limits": {"cpus": 1}}]}, "4 is above the limit of 1"),
        (OLD | {"guarantee": CPUS | {"role": "ads"}}, "cannot name reserved"),
        (OLD | {"guarantee": CPUS | {"type": "scalar"}}, "must be SCALAR"),
        ([{"role": "a", "weight": 0}], "[0].weight: must be from"),
        ([{"role": "a//b", "weight": 1}], "[0].role: 'a//b' is not a role"),
        ({"type": "GET_QUOTA"}, "this is the request"),
        ({"type": "GET_STATE"}, "holds no quota or weights"),
        ({}, "names no role"),
        ('{"infos": []\n]', "line 2, column 1"),
        ('// saved\n{"infos": []}', "remove the comment"),
        (QUEUES.replace("name: default", "name:\xa0default"), "no-break space"),
        ('{"infos": [], "infos": []}', "given twice"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_wrong_file_is_refused_with_file_place_and_cause(read, tmp_path, content, message):
    error = str(refusal(read, content))
    assert error.startswith(str(tmp_path / "saved")) and message in error


def test_aliases_of_aliases_are_followed_only_up_to_the_maximum(read, tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_nodes, "_MAX_VALUES", 2000)
    error = str(refusal(read, BOMB))
    assert error.startswith(str(tmp_path / "saved")) and "with its aliases followed" in error


def test_quota_and_weights_do_not_wipe_each_other_or_other_roles(user):
    (user.home / "weights").write_text('[{"role": "q", "weight": 3}, {"role": "other", "weight": 2}]')
    (user.home / "queues").write_text(capped("vcore: 2, pods: 9"))
    (user.home / "again").write_text('[{"role": "q", "weight": 4}]')
    assert user.run("role", "apply", "weights").returncode == 0
    result = user.run("role", "apply", "queues")
    assert result.stdout == "changed q: limit none -> cpus:2\n"
    assert "weights, and all other roles, stay" in result.stderr
    assert "not carried over: queue root.q, max: pods" in result.stderr
    assert user.run("role", "apply", "again").stdout.splitlines() == [
        "changed q: weight 3 -> 4",
        "kept other, which the file does not name: weight 2",
    ]
