"""Phrases in a master's errors by which released command lines choose their advice. Never change one here."""

import re

import pytest

from evenhand.cli.cures import cure_for
from evenhand.master.core import rights
from evenhand.model import Endpoint, ErrorCode, EvenhandError, Principal, RoleChange, TokenKind
from tests.master.driver import ADMIN, Driver

CERTIFICATE = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


def busy_master():
    driver = Driver()
    driver.agent()
    driver.framework("f", "eng").launch("t")
    return driver


def use_anothers_role():
    rights.check_roles(Principal("ann", roles=["eng"], user="ann"), ["ops"])


def take_anothers_agent_id():
    rights.check_speaks_for(Principal("nodes", TokenKind.AGENT), "a1", "one key", "another key")


def find_jobs_that_are_away():
    driver, service = Driver(), "evenhand.v1.JobsService"
    driver.framework("jobs", endpoint=Endpoint(service, "here:1", CERTIFICATE)).disconnect()
    driver.views.find_service(ADMIN, service)


def limit_below_use():
    driver = busy_master()
    driver.operations.update_roles([RoleChange("eng", limit={"cpus": 1})])


def guarantee_too_much():
    driver = busy_master()
    driver.operations.update_roles([RoleChange("eng", guarantee={"cpus": 99_000})])


def remove_a_busy_agent():
    driver = busy_master()
    driver.operations.remove_agent("a1")


@pytest.mark.parametrize(
    ("mistake", "code", "phrase", "advice"),
    [
        (use_anothers_role, ErrorCode.FORBIDDEN, "may not use the role", "--role"),
        (take_anothers_agent_id, ErrorCode.FORBIDDEN, "^another agent", None),
        (find_jobs_that_are_away, ErrorCode.UNAVAILABLE, "JobsService', is away$", "serve jobs"),
        (limit_below_use, ErrorCode.CONFLICT, r"\bforcing it\b", "--force"),
        (guarantee_too_much, ErrorCode.CONFLICT, r"\bforce it\b", "--force"),
        (remove_a_busy_agent, ErrorCode.CONFLICT, r"\bforce the removal\b", "--force"),
    ],
)
def test_an_error_keeps_the_phrase_that_it_is_known_by(mistake, code, phrase, advice):
    with pytest.raises(EvenhandError) as refusal:
        mistake()
    error = refusal.value
    assert error.code is code and re.search(phrase, error.message)
    cure = cure_for(error)
    assert advice in cure if advice else cure is None
