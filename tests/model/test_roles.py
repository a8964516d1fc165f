import pytest

from evenhand.model import RoleChange, RolePolicy, parse_amounts
from evenhand.model.roles import check_role, is_within, parent_role, parse_role_change
from tests.model.refusals import refusal


@pytest.mark.parametrize("name", ["*", "eng/ml", "a.b", "a-b", "équipe/日本", "/".join("a" * 32)])
def test_valid_names(name):
    assert RoleChange(name).name == name


@pytest.mark.parametrize(
    "name",
    ["", "/a", "a/", "a//b", "-a", "a/-b", ".", "..", "a/*", "*/a", "a b", "a\tb", "a\xa0b", "\x1b[0m", "a" * 256],
)
def test_invalid_names(name):
    assert refusal(check_role, "role", name).field == "role"


def test_depth_is_bounded():
    assert "maximum is 32" in refusal(check_role, "role", "/".join("a" * 33)).message


def test_ancestry_goes_by_whole_parts():
    assert (parent_role("eng/ml/a"), parent_role("eng")) == ("eng/ml", "")
    assert is_within("eng/ml", "eng") and is_within("eng", "eng")
    assert not is_within("engine", "eng") and not is_within("eng", "eng/ml")


@pytest.mark.parametrize("weight", [0, -1, 0.0001, 1e7, float("nan"), float("inf")])
def test_a_weight_out_of_range_is_refused(weight):
    assert refusal(RoleChange, "eng", weight).field == "weight"


def test_a_zero_limit_forbids_and_a_zero_guarantee_is_none():
    policy = RolePolicy(guarantee={"gpus": 0}, limit={"gpu": 0})
    assert (policy.guarantee, policy.limit) == ({}, {"gpus": 0})


def test_a_bad_amount_is_named_by_its_path():
    assert refusal(RoleChange, "eng", limit={"mem": -1}).field == "limit.mem"
    assert refusal(RoleChange, "eng", guarantee={"ports": 1}).field == "guarantee.ports"


def test_a_change_keeps_what_it_omits_and_replaces_what_it_gives():
    policy = RolePolicy(2, {"cpus": 1000}, {"cpus": 4000, "mem": 1000})
    assert RoleChange("eng").applied_to(policy) == policy
    assert RoleChange("eng", limit={"cpus": 8000}).applied_to(policy) == RolePolicy(2, {"cpus": 1000}, {"cpus": 8000})
    assert RoleChange("eng", 3, {}, {}).applied_to(policy) == RolePolicy(3)


def test_text_in_place_of_amounts_is_refused_with_the_way_to_read_it():
    error = refusal(RoleChange, "eng", limit="cpus:8")
    assert error.field == "limit" and "parse_amounts" in error.message


@pytest.mark.parametrize(
    ("text", "after"),
    [
        ("cpus:2", "cpus:2;gpus:0"),
        ("mem:1Gi", "cpus:8;mem:1024;gpus:0"),
        ("GPU : None; cpu:1", "cpus:1"),
        ("disk:none", "cpus:8;gpus:0"),
        ("none", ""),
        ("", ""),
        ("NONE;mem:1", "mem:1"),
    ],
)
def test_a_text_changes_only_the_resources_that_it_names(text, after):
    policy = RolePolicy(2, {"disk": 1000}, {"cpus": 8000, "gpus": 0})
    changed = parse_role_change("eng", limit=text).applied_to(policy)
    assert changed == RolePolicy(2, {"disk": 1000}, parse_amounts(after))


@pytest.mark.parametrize(
    "text", ["cpus:1;cpu:none", "cpus:none;cpus:none", "cpus:1;none", "cpus(a):none", "ports:none"]
)
def test_a_text_that_could_mean_two_things_is_refused(text):
    assert refusal(parse_role_change, "eng", guarantee=text).field.startswith("guarantee")


def test_a_guarantee_of_zero_lifts_that_resource():
    policy = RolePolicy(guarantee={"cpus": 1000, "mem": 1000})
    assert RoleChange("eng", guarantee_changes={"cpu": 0}).applied_to(policy).guarantee == {"mem": 1000}
