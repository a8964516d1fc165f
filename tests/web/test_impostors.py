"""What a browser sends to whoever has the dashboard's plain port."""

import contextlib
import json

from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from evenhand.wire.channels import split_address
from tests.waiting import PATIENCE_SECONDS, eventually
from tests.web.chromium import open_chromium

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@contextlib.asynccontextmanager
async def listening(answer, port=0):
    """Gives its address, and the credential and body of each request."""
    heard = []

    async def serve(request):
        heard.append((request.headers.get("Authorization", "").removeprefix("Bearer "), await request.text()))
        return await answer(request)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", serve)
    async with TestServer(app, port=port) as server:
        yield f"http://127.0.0.1:{server.port}", heard


async def type_token(page, token):
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("the token was not sent")


async def test_what_an_open_tab_and_an_old_link_give_away_is_worth_nothing_afterwards(site):
    async def ask_for_a_token(request):
        if request.path == "/api/proof":
            return web.json_response({"proof": "0" * 64})
        return web.json_response({"error": {"code": "unauthenticated", "message": "sign in again"}}, status=401)

    link, token = site.master.sign_in_url(), site.master.config.token
    async with open_chromium() as browser:
        page = await browser.new_page()
        await page.goto(link)
        await expect(page.locator("#principal")).to_have_text("admin")
        await site.master.stop()
        async with listening(ask_for_a_token, split_address(site.url)[1]) as (_, heard):
            await eventually(lambda: heard)
            await type_token(page, token)
        await site.master.start()

    (session,) = {credential for credential, _ in heard if credential}
    assert session.startswith("ehs_") and token not in json.dumps(heard)
    assert (await site.ask("GET", "/api/roles", session))[0] == 401
    assert (await site.ask("POST", "/api/session", "", json={"code": link.partition("#code=")[2]}))[0] == 401


async def test_a_page_sends_no_token_through_a_relay_on_another_port(site):
    async def relay(request):
        headers = {"Content-Type": "application/json"}
        async with site.request(request.method, request.path, "", headers, data=await request.read()) as answer:
            return web.Response(status=answer.status, body=await answer.read(), content_type=answer.content_type)

    async with open_chromium() as browser, listening(relay) as (url, heard):
        page = await browser.new_page()
        await page.goto(url)
        await type_token(page, site.master.config.token)
    assert "nonce" in json.dumps(heard) and site.master.config.token not in json.dumps(heard)
