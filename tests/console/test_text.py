"""Text from users, models and tools stays text, and loses nothing."""

import pytest
from playwright.async_api import expect

from tests.console.kit import PHONE, SESSION, overflows, replies, say
from tests.kit import agent_of
from turnlog import Media, Message, Source, tool
from turnlog.testing import call

pytestmark = pytest.mark.asyncio(loop_scope="module")

HOSTILE = (
    '<img src="/leak" onerror="window.owned=1"><script>window.owned=1</script> '
    "![pixel](http://127.0.0.1/leak) [click](javascript:window.owned=1) [d](data:text/html,x)"
)
MARKDOWN = {
    "**a** *b* `c` ~~d~~": "<p><strong>a</strong> <em>b</em> <code>c</code> <s>d</s></p>",
    "**a *b* c**": "<p><strong>a <em>b</em> c</strong></p>",
    "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "是**“对”**的": "<p>是<strong>“对”</strong>的</p>",
    "look_up_order, 2 * 3 * 4, \\*": "<p>look_up_order, 2 * 3 * 4, *</p>",
    "# A\r\nb\n\n---": "<h2>A</h2><p>b</p><hr>",
    "```py\n<b>\n\n**x**": "<pre><code>&lt;b&gt;\n\n**x**</code></pre>",
    "> a\n> b": "<blockquote><p>a\nb</p></blockquote>",
    "3. a\n   - b\n\n4. c": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>",
    "a|b\n-|-\n1|x\\|y": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td>1</td><td>x|y</td></tr></tbody></table></div>",
    "See https://a.example/b.": "<p>See <a>https://a.example/b</a>.</p>",
    "(https://a.example/x_(y))": "<p>(<a>https://a.example/x_(y)</a>)</p>",
    "[a](https://a.example/x_(y)) z": "<p><a>a</a> z</p>",
}
LITERAL = [
    "3*5=15 and 2*4=8",
    "(1+2)*(3+4)*(5+6)",
    "6222****1234 or 6222 **** **** 1234",
    "****1234 and 5678****",
    "138**5678, 139**1234",
    "j***@example.org, k***@e***.org, *b*@example.org",
    r"C:\Users\me\_data and D:\_old_\*.txt",
    r"\\server\share\#1\.git",
    "src/__init__.py, *.py and *.md",
    "王*明和李*华，5元*3件*2",
    "3~5天，6~8天",
]


async def rendered(console, texts, read):
    agent = agent_of()
    await agent.append(*texts, session="s")
    async with console(agent, SESSION) as page:
        await expect(page.locator(".prose")).to_have_count(len(texts))
        return await page.locator(".prose").evaluate_all(f"nodes => nodes.map(node => {read})")


async def test_markdown(console):
    bare = """node.innerHTML.replace(/ [a-z-]+="[^"]*"/g, "")"""
    assert await rendered(console, list(MARKDOWN), bare) == list(MARKDOWN.values())


async def test_no_character_of_a_sum_a_mask_or_a_path_is_lost(console):
    texts = [*LITERAL, *(f"**Note: {text}.**" for text in LITERAL), *(f"`{t}`" for t in LITERAL)]
    shown = [*LITERAL, *(f"Note: {text}." for text in LITERAL), *LITERAL]
    assert await rendered(console, texts, "node.textContent") == shown


async def test_marks_that_never_close_do_not_hang_the_page(console):
    marks = "> ", "- ", "[", "*a ", "`", "_a ", "[a](", "|-\n", "*", "_", "\\", "**a", "a*@"
    assert all(await rendered(console, [mark * 20_000 for mark in marks], "node.innerHTML"))


async def test_a_wide_chinese_table_scrolls_on_a_phone(console):
    table = f"{'|订单编号' * 6}|\n{'|-' * 6}|\n{'|已发货等待签收' * 6}|"
    await (agent := agent_of(table)).run("查询", session="s")
    async with console(agent, SESSION, locale="zh-CN", **PHONE) as page:
        assert (await page.locator("td").first.bounding_box())["height"] < 40  # one line
        assert await page.locator(".table").evaluate("node => node.scrollWidth > node.clientWidth")
        assert not await overflows(page)


async def test_hostile_text_stays_text_everywhere(console):
    @tool(approval=HOSTILE)
    def pay(to: str) -> str: ...

    def fetch() -> str:
        return HOSTILE

    script = call("fetch"), [HOSTILE, call("pay", to=f"\u202e{HOSTILE}")]
    agent = agent_of(*script, tools=[fetch, pay])
    asked = Message.user(HOSTILE, Media("image/png", url="http://127.0.0.1/leak"))
    await agent.run(asked, session="<b>s</b>", user="<i>u</i>")
    async with console(agent, "#inbox") as page:
        await expect(page.locator(".wait dd")).to_have_text(f"\\u202e{HOSTILE}")
        await page.locator(".wait a").click()
        await expect(page.locator(".user .said")).to_have_text(HOSTILE)
        await expect(replies(page)).to_contain_text("<script>window.owned=1</script>")
        await expect(replies(page).locator("a")).to_have_text(["Image: pixel"])
        await expect(page.locator(".call pre")).to_have_text(HOSTILE)
        await expect(page.locator("body :is(script, hgroup b, hgroup i), main img")).to_have_count(
            0
        )
        assert await page.evaluate("window.owned") is None
        markup = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }"
        assert await page.evaluate(markup) == "TypeError"


async def test_sources_are_listed_under_a_reply_as_text_and_links(console):
    def search() -> list[Source]:
        return [Source("A.", HOSTILE, id="a"), Source("B.", "Help", "https://shop.example/", "b")]

    async with console(agent_of(call("search"), "Yes [^a] [^b].", tools=[search])) as page:
        await say(page, "Go")
        await expect(page.locator(".source")).to_have_text([f"[^a] {HOSTILE}", "[^b] Help"])
        await expect(page.locator(".source a")).to_have_attribute("href", "https://shop.example/")
