"""Signing in and out, and what the console says when it cannot be kept up to date."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from tests.console.kit import box, button, opened, program, replies, say, team_app, visit, waits
from tests.kit import Gate, agent_of
from tests.server.live import served
from tests.servers import free_port
from turnlog.server import Caller, Limits, create_app
from turnlog.testing import call

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUICK = Limits(reauthenticate_seconds=0.3)

# The proxy signs people in with a cookie, and tells the app who they are in a header.
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {
    listen 127.0.0.1:%d;
    location = /login {
      default_type text/html;
      return 200 '<a href="/in">Sign in as ann</a>';
    }
    location = /in { add_header Set-Cookie "login=ann; HttpOnly"; return 302 /support/; }
    location = /out { add_header Set-Cookie "login=; Max-Age=0"; return 302 /login; }
    location /support/ {
      if ($cookie_login = "") { return 302 /login; }
      proxy_set_header X-User $cookie_login;
      proxy_pass %s/;
    }
  }
}
"""


async def test_a_token_comes_from_the_dialog_or_the_address(console):
    app = create_app(agent := agent_of("Hi"), token="s3cret")
    async with console(agent, "#token=wrong", app) as page:
        await page.get_by_role("textbox", name="Access token").fill("s3cret")
        await page.keyboard.press("Enter")
        await say(page, "Hello")
        await expect(replies(page)).to_have_text(["Hi"])
    async with console(agent, "#token=s3cret", app) as page:
        await expect(page.locator(".sessions")).to_contain_text("Hello")
        assert "s3cret" not in page.url


async def test_a_late_refusal_of_the_old_token_does_not_ask_for_another(console):
    agent, gate = agent_of("Hi"), Gate()

    async def delay(route):
        if route.request.headers["authorization"] == "Bearer old":
            await gate.hold()
        await route.continue_()

    async with console(agent, "#token=old", create_app(agent, token="new")) as page:
        await page.route("**/api/me?*", delay)
        await gate.reached.wait()
        await visit(page, "#token=new&session=s&user=default")
        await expect(page.get_by_text("No sessions yet.")).to_be_visible()
        async with page.expect_response(lambda response: response.status == 401):
            gate.opened.set()
        await say(page, "Hello")
        await expect(replies(page)).to_have_text(["Hi"])
        await expect(page.get_by_role("dialog")).to_have_count(0)


async def test_a_new_token_link_takes_effect_and_signing_out_forgets_it(console):
    await (agent := agent_of("Hi")).run("Hello", session="s")
    async with console(agent, "#token=old", create_app(agent, token="new")) as page:
        await expect(page.get_by_role("dialog")).to_contain_text("not accepted")
        await visit(page, "#token=new&session=s")
        await expect(replies(page)).to_have_text(["Hi"])
        await box(page).fill("A private draft")
        async with page.expect_event("load"):
            await button(page, "Sign out").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Enter an access token")
        kept = await page.evaluate("JSON.stringify(sessionStorage)")
        assert "new" not in kept and "private" not in kept and "Hello" not in await page.content()


async def test_the_page_starts_anew_when_the_cookie_is_someone_elses(console):
    await (agent := agent_of("Private")).run("Hello", session="s", user="mei")
    async with console(agent, "#session=s", team_app(agent, limits=QUICK), user="mei") as page:
        await expect(replies(page)).to_have_text(["Private"])
        await box(page).fill("Private too")
        await page.evaluate("document.cookie = 'me=omar'")
        await expect(page.locator("hgroup")).to_contain_text("omar")
        assert "Private" not in await page.content() + await page.evaluate(
            "JSON.stringify(sessionStorage)"
        )


async def test_it_says_that_the_server_has_stopped(browser):
    async with asyncio.TaskGroup() as group:
        url, stop = asyncio.Future(), asyncio.Event()

        async def serve():
            async with served(create_app(agent_of())) as client:
                url.set_result(client.url)
                await stop.wait()

        group.create_task(serve())
        async with opened(browser, await url, "#inbox") as page:
            await expect(page.get_by_text("No sessions yet.")).to_be_visible()
            stop.set()
            await expect(page.locator(".outage")).to_contain_text("may be out of date")


@asynccontextmanager
async def proxied(upstream, folder):
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX % (port, upstream))
    options = ["-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", "error_log stderr debug;"]
    nginx = await asyncio.create_subprocess_exec(program("nginx"), *options, stderr=-1)
    try:
        async for line in nginx.stderr:
            if b"epoll add event" in line:  # it has begun to accept
                break
        draining = asyncio.create_task(nginx.stderr.read())
        yield f"http://127.0.0.1:{port}"
    finally:
        nginx.terminate()
        await nginx.wait()
    await draining


async def test_behind_a_reverse_proxy_a_sign_in_begins_expires_and_ends(browser, shop, tmp_path):
    agent = agent_of(call("refund", cents=5), "Paid", tools=shop.tools)
    app = create_app(
        agent,
        authenticate=lambda request: Caller(request.headers["x-user"], operator=True),
        limits=QUICK,
        sign_out="/out",
    )
    async with (
        served(app) as client,
        proxied(client.url, tmp_path) as url,
        opened(browser, url, "support/") as page,
    ):
        await page.get_by_role("link", name="Sign in as ann").click()
        await expect(page.locator("nav footer")).to_contain_text("ann")
        await visit(page, "#inbox")
        await expect(page.get_by_text("Nothing is waiting.")).to_be_visible()
        cookies = await page.context.cookies()
        await page.context.clear_cookies()
        await expect(page.get_by_role("dialog")).to_contain_text("Your sign-in has expired")
        await agent.run("Refund", session="s", user="mei")
        await page.context.add_cookies(cookies)  # as by signing in again in another tab
        await button(page, "Approve").click()
        await expect(waits(page)).to_have_count(0)
        await button(page, "Sign out").click()
        await expect(page.get_by_role("link", name="Sign in as ann")).to_be_visible()
    assert shop.ran == ["refund 5"]
