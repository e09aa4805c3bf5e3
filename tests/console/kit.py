"""What the console's tests do on a page."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from turnlog.server import Caller, create_app

SESSION = "#session=s&user=default"
PHONE = {"viewport": {"width": 390, "height": 700}, "is_mobile": True, "has_touch": True}


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@asynccontextmanager
async def opened(browser, url, address="", *, user=None, **device):
    """A page. A script error, a breach of the security policy or a request elsewhere fails it."""
    faults = []

    def note_request(request):
        if not request.url.startswith((url, "data:", "blob:")) or "leak" in request.url:
            faults.append(request.url)

    async with await browser.new_context(**device) as context:
        if user:
            await context.add_cookies([{"name": "me", "value": user, "url": url}])
        page = await context.new_page()
        page.on("request", note_request)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        await page.goto(f"{url}/{address}")
        yield page
    assert faults == []


def team_app(agent, **options):
    """An app that believes the cookie `me`. ann and bob are operators."""

    async def by_cookie(request):
        user = request.cookies.get("me")
        return user and Caller(user, operator=user in ("ann", "bob"))

    return create_app(agent, authenticate=by_cookie, **options)


def box(page):
    return page.locator(".composer textarea")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def replies(page):
    return page.locator(".items > .message.agent:not(.outgoing)")


def waits(page):
    return page.locator(".wait:not(.done)")


def card(page, text):
    return page.locator(".wait", has_text=text)


def turn(page):
    return page.locator(".turn:not(.notes)").first


async def say(page, text):
    await box(page).fill(text)
    await box(page).press("Enter")


async def visit(page, address):
    await page.evaluate("address => location.hash = address", address)


async def tab_to(page, target, key="Tab"):
    await expect(target).to_be_visible()
    for _ in range(60):
        if await target.evaluate("node => node === document.activeElement"):
            return
        await page.keyboard.press(key)
    raise AssertionError(f"The keyboard does not reach {target}.")


async def point_at(page, target):
    """Rest the pointer on an element. Gives the element's place."""
    await target.hover()
    return await target.bounding_box()


async def click_here(page, count=1):
    await page.mouse.down(click_count=count)
    await page.mouse.up(click_count=count)


async def overflows(page):
    check = "nodes => nodes.some((node) => node.scrollWidth > node.clientWidth)"
    return await page.locator("html, body, .scroller").evaluate_all(check)
