"""Refusals that share a code are told apart by their cause, from which the command line takes its hint."""

import pytest

from evenhand.cli.hints import hint_for
from evenhand.master.core import rights
from evenhand.model import Endpoint, ErrorCause, ErrorCode, EvenhandError, Principal, RoleChange, TokenKind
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
    ("mistake", "code", "cause", "advice"),
    [
        (use_anothers_role, ErrorCode.FORBIDDEN, ErrorCause.ROLE_NOT_ALLOWED, "--role"),
        (take_anothers_agent_id, ErrorCode.FORBIDDEN, ErrorCause.AGENT_ID_TAKEN, None),
        (find_jobs_that_are_away, ErrorCode.UNAVAILABLE, ErrorCause.SERVICE_AWAY, "serve jobs"),
        (limit_below_use, ErrorCode.CONFLICT, ErrorCause.NEEDS_FORCE, "--force"),
        (guarantee_too_much, ErrorCode.CONFLICT, ErrorCause.NEEDS_FORCE, "--force"),
        (remove_a_busy_agent, ErrorCode.CONFLICT, ErrorCause.NEEDS_FORCE, "--force"),
    ],
)
def test_a_refusal_has_its_cause_and_its_hint_whatever_its_words(mistake, code, cause, advice):
    with pytest.raises(EvenhandError) as refusal:
        mistake()
    error = refusal.value.restated("other words").within("somewhere")
    assert (error.code, error.cause) == (code, cause)
    assert advice in hint_for(error) if advice else hint_for(error) is None
