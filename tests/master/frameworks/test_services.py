"""Services that frameworks publish."""

import dataclasses

import pytest

from evenhand.master.core.stored import FRAMEWORK, decode_state
from evenhand.model import Endpoint, ErrorCode, EvenhandError, FrameworkSpec, calls
from evenhand.model.events import Reply
from tests.master.driver import ADMIN, Framework

SHOP = Endpoint("shop.v1.Orders", "here:1", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
MOVED = dataclasses.replace(SHOP, address="there:2")


def spec(endpoint, name="shop"):
    return FrameworkSpec(name, ["*"], endpoint=endpoint)


def lookup(driver, service=SHOP.service):
    try:
        return driver.views.find_service(ADMIN, service)[0]
    except EvenhandError as error:
        return error.code


def test_a_service_is_found_while_connected_away_across_restarts_and_gone_with_its_framework(driver):
    assert (lookup(driver), lookup(driver, "")) == (ErrorCode.NOT_FOUND, ErrorCode.INVALID)
    shop = driver.framework("shop", endpoint=SHOP)
    assert (lookup(driver), lookup(driver, "shop.v1.Other")) == (SHOP, ErrorCode.NOT_FOUND)
    shop.disconnect()
    assert lookup(driver) is ErrorCode.UNAVAILABLE
    driver.restart()
    with pytest.raises(EvenhandError, match=f"'shop' \\({shop.id}\\), which publishes 'shop.v1.Orders', is away"):
        driver.views.find_service(ADMIN, SHOP.service)
    shop = driver.framework("shop", framework_id=shop.id, endpoint=MOVED)
    assert lookup(driver) == MOVED
    shop.disconnect()
    driver.advance(61)
    assert lookup(driver) is ErrorCode.NOT_FOUND


def test_an_update_publishes_moves_and_withdraws_but_only_once_it_is_stored(driver):
    shop = driver.framework("shop")
    driver.disk_is_full = True
    assert shop.try_call(calls.UpdateFramework(spec(SHOP))).error.code is ErrorCode.NOT_STORED
    assert lookup(driver) is ErrorCode.NOT_FOUND
    driver.disk_is_full = False
    for endpoint in (SHOP, MOVED, None):
        shop.call(calls.UpdateFramework(spec(endpoint)))
        assert lookup(driver) == (endpoint or ErrorCode.NOT_FOUND)
        assert decode_state(driver.records).frameworks[shop.id].spec.endpoint == endpoint


def test_a_user_may_not_publish_and_a_delegate_may(driver):
    driver.token("ann", roles=["*"], user="ann")
    driver.token("deputy", "delegate")
    subscribed = Framework(driver, "ann").try_call(calls.Subscribe(spec(SHOP)))
    updated = driver.framework(token="ann").try_call(calls.UpdateFramework(spec(SHOP)))
    for reply in (subscribed, updated):
        assert reply.error.code is ErrorCode.FORBIDDEN
        assert "publishing an endpoint needs a token of the kind admin or delegate" in reply.error.message
    assert lookup(driver) is ErrorCode.NOT_FOUND
    driver.framework(token="deputy", endpoint=SHOP)
    assert lookup(driver) == SHOP


def test_only_one_connected_framework_publishes_a_service(driver):
    first, second = driver.framework("first", endpoint=SHOP), driver.framework("second")
    subscribed = Framework(driver).try_call(calls.Subscribe(spec(MOVED)))
    for reply in (subscribed, second.try_call(calls.UpdateFramework(spec(MOVED)))):
        assert reply.error.code is ErrorCode.CONFLICT
        assert f"'first' ({first.id}) publishes 'shop.v1.Orders' already" in reply.error.message
    assert (lookup(driver), driver.views.cluster("").frameworks) == (SHOP, 2)

    successor = driver.framework("first", framework_id=first.id, endpoint=SHOP)
    successor.disconnect()
    second.call(calls.UpdateFramework(spec(MOVED)))
    assert Framework(driver).try_call(calls.Subscribe(spec(SHOP), first.id)).error.code is ErrorCode.CONFLICT
    assert lookup(driver) == MOVED


def test_nobody_else_steps_in_for_a_publisher_that_is_away(driver):
    driver.token("deputy", "delegate", roles=["*"])
    shop = driver.framework("shop", endpoint=SHOP)
    shop.disconnect()
    driver.restart()
    error = Framework(driver, "deputy").try_call(calls.Subscribe(spec(MOVED))).error
    assert error.code is ErrorCode.FORBIDDEN and "belongs to 'admin' until" in error.message
    assert lookup(driver) is ErrorCode.UNAVAILABLE
    driver.operations.teardown_framework(ADMIN, shop.id)
    driver.framework(token="deputy", endpoint=MOVED)
    assert lookup(driver) == MOVED


def test_of_two_that_wait_for_the_disk_together_only_the_first_publishes(driver):
    driver.disk_is_stuck = True
    first, second = Framework(driver), Framework(driver)
    driver.core.call(first.link, 1, calls.Subscribe(spec(SHOP)))
    assert second.try_call(calls.Subscribe(spec(MOVED))).error.code is ErrorCode.CONFLICT
    driver.disk_is_stuck = False
    assert [reply.error for reply in first.take(Reply)] == [None]
    assert lookup(driver) == SHOP


def test_a_damaged_endpoint_in_the_store_is_named(driver):
    key = FRAMEWORK + driver.framework(endpoint=SHOP).id
    with pytest.raises(EvenhandError, match=f"{key}' is damaged"):
        decode_state(driver.records | {key: driver.records[key].replace(b'"address"', b'"place"')})


def test_a_ticket_names_its_caller_to_the_publisher_alone_and_is_no_token(driver):
    ann, tokens = driver.token("ann", roles=["eng"], user="ann"), driver.core.tokens
    driver.token("shopkeeper", "delegate", roles=["eng"])
    driver.framework("shop", "eng", token="shopkeeper", endpoint=SHOP)
    _, ticket = driver.views.find_service(ann, SHOP.service)

    assert tokens.find_by_ticket(ticket, "shopkeeper").principal == ann
    assert tokens.find(ticket) is tokens.find_by_ticket(ticket, "admin") is None
    assert tokens.find_by_ticket(ticket[:-1] + "x", "shopkeeper") is None
    driver.perform(tokens.revoke("ann"))
    assert tokens.find_by_ticket(ticket, "shopkeeper") is None
