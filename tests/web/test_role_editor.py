"""The role editor in a real browser, beside another admin."""

import pytest
from playwright.async_api import expect

from evenhand.model import RolePolicy, parse_amounts
from tests.web import test_browser

pytestmark = pytest.mark.asyncio(loop_scope="module")

browser, site, page = test_browser.browser, test_browser.site, test_browser.page


async def open_editor(site, page, **settings):
    await site.simulate_agents({"a": "cpus:16;mem:16Gi"})
    await site.operator.set_role("lab", **settings)
    await page.goto(site.master.sign_in_url())
    await page.get_by_role("button", name="Edit lab").click()


async def save(page, label, text):
    await page.get_by_label(label, exact=True).fill(text)
    await page.get_by_role("button", name="Save").click()


async def policy_of(site):
    [role] = await site.operator.list_roles()
    return role.policy


@pytest.mark.parametrize(("text", "limit"), [("cpus:2;disk:1", "cpus:2;gpus:0;disk:7"), ("", "gpus:0")])
async def test_an_editor_undoes_nothing_that_was_changed_after_it_opened(site, page, text, limit):
    await open_editor(site, page, limit="cpus:8;mem:1Gi" + ";disk:1" * bool(text))
    await site.operator.set_role("lab", weight=3, limit="gpus:0" + ";disk:7" * bool(text))
    await save(page, "Limit", text)
    await expect(page.get_by_text("Saved lab.")).to_be_attached()
    assert await policy_of(site) == RolePolicy(3, limit=parse_amounts(limit))


@pytest.mark.parametrize(
    ("label", "text", "clash"),
    [("Limit", "cpus:2", "cpus from 8 to 4"), ("Weight", "2", "weight from 0.333333333333 to 5")],
)
async def test_a_value_that_both_have_changed_is_not_overwritten(site, page, label, text, clash):
    await open_editor(site, page, weight=1 / 3, limit="cpus:8")
    await site.operator.set_role("lab", weight=5, limit="cpus:4")
    await save(page, label, text)
    await expect(page.get_by_role("alert").filter(has_text=clash)).to_be_visible()
    await expect(page.get_by_role("button", name="Force it")).to_be_hidden()
    assert await policy_of(site) == RolePolicy(5, limit={"cpus": 4000})

    await page.get_by_role("button", name="Cancel").click()
    await test_browser.soon(page, page.get_by_text("limit 4"))
    await page.get_by_role("button", name="Edit lab").click()
    await save(page, label, text)
    await expect(page.get_by_text("Saved lab.")).to_be_attached()


async def test_a_misspelt_resource_is_refused_and_cannot_lift_a_limit(site, page):
    await open_editor(site, page, limit="cpus:8")
    await save(page, "Limit", "cups:10")
    await expect(page.get_by_role("alert").filter(has_text="did you mean cpus?")).to_be_visible()
    await expect(page.get_by_role("button", name="Force it")).to_be_hidden()
    forced = {"name": "lab", "limit": "cups:10", "limit_before": "cpus:8", "force": True}
    assert (await site.ask("PATCH", "/api/roles", json=forced))[0] == 409
    assert (await policy_of(site)).limit == {"cpus": 8000}

    await save(page, "Limit", "cpus:8;fpga:1")
    await page.get_by_role("button", name="Force it").click()
    await expect(page.get_by_text("Saved lab.")).to_be_attached()
    assert (await policy_of(site)).limit == {"cpus": 8000, "fpga": 1000}


async def test_member_and_time_limits_are_edited_and_shown(site, page):
    await open_editor(site, page, member_limit="cpus:2", default_time_limit="90m")
    await expect(page.get_by_label("Default time limit")).to_have_value("1h30m")
    for text, refusal in (("soon", "is not a time"), ("1h", "below lab's default"), ("999d", "a year")):
        await save(page, "Maximum time limit", text)
        await expect(page.locator(".field").filter(has_text="Maximum")).to_contain_text(refusal)
    await page.get_by_label("Member limit").fill("cpus:2;mem:1Gi")
    await save(page, "Maximum time limit", "2h")
    await test_browser.soon(page, page.get_by_text("at most 2h"))
    await expect(page.get_by_text("1Gi per member")).to_be_visible()
    assert await policy_of(site) == RolePolicy(1, {}, {}, parse_amounts("cpus:2;mem:1Gi"), 5400, 7200)

    await page.get_by_role("button", name="Edit lab").click()
    await site.operator.set_role("lab", max_time_limit="3h")
    await save(page, "Maximum time limit", "")
    await expect(page.get_by_role("alert").filter(has_text="from 2h to 3h")).to_be_visible()
    await page.get_by_label("Maximum time limit").fill("2h")
    await save(page, "Default time limit", "")
    await expect(page.locator(".editor")).to_have_count(0)
    assert await policy_of(site) == RolePolicy(1, {}, {}, parse_amounts("cpus:2;mem:1Gi"), 0, 10800)
