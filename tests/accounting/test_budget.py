import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.accounting.models import Moderation, Summaries, agent_with, ask, dime, model, reply
from tests.kit import Gate, Process, S, collect, statuses, texts
from turnlog import (
    Agent,
    Context,
    InvalidInput,
    LimitReached,
    Media,
    Message,
    Middleware,
    Model,
    ModelError,
    Price,
    Reply,
    Settings,
    StoreError,
    Usage,
)
from turnlog.harness import Budget
from turnlog.stores import MemoryStore
from turnlog.testing import call

LIMIT = ("limit", "dollar budget")
DIME = Settings(max_tokens=100)


def ending(result):
    return result.reason, result.stop_reason


def counting(model, count):
    """A script of functions cannot count by itself."""

    async def count_tokens(request):
        return count(request)

    model.count_tokens = count_tokens
    return model


async def completed(agent, times, **where):
    return sum([(await agent.run("Hi", **where)).reason == "completed" for _ in range(times)])


async def test_a_turn_ends_as_limit_before_the_budget_is_passed(store_url):
    async with agent_with(dime(), Budget(0.35), store=store_url) as agent:
        assert await completed(agent, 3, **S) == 3
        assert ending(await agent.run("More", **S)) == LIMIT
        assert len(agent.model.requests) == 3
        assert await completed(agent, 1, session="other") == 1
        raised = agent_with(dime(), Budget(0.45), store=agent.store)
        assert await completed(raised, 2, **S) == 1


async def test_a_users_budget_outlasts_their_sessions():
    agent = agent_with(dime(), Budget(0.25, per="user", name="allowance"))
    for _ in range(2):
        await agent.delete((await agent.run("Hi", user="mei")).session, user="mei")
    assert ending(await agent.run("Hi", user="mei")) == ("limit", "allowance")
    assert await completed(agent, 1, user="ana") == 1
    assert {info.user for info in await agent.sessions()} == {"mei", "ana"}
    await agent.erase_user("mei")
    assert await completed(agent, 1, user="mei") == 1


async def test_each_value_of_a_label_has_the_budget():
    agent = agent_with(dime(), Budget(0.25, per="tenant"))
    assert await completed(agent, 1, user="mei", labels={"tenant": "acme"}) == 1
    assert await completed(agent.scoped({"tenant": "acme"}), 3, user="ana") == 1
    assert await completed(agent, 3, labels={"tenant": "other"}) == 2
    with pytest.raises(InvalidInput, match="no such label"):
        await agent.run("Hi")


class Clock(MemoryStore):
    def __init__(self):
        super().__init__()
        self.now, self.appended = 1e9, asyncio.Event()

    async def append(self, key, batch):
        self.appended.set()
        return await super().append(key, batch)

    async def read(self, key, after, limit):
        return (await super().read(key, after, limit)).replace(now=self.now)


class Polled(Process):
    reads = 0

    async def read(self, key, after, limit):
        self.reads += key.part.startswith("budget")
        return await super().read(key, after, limit)

    async def polled(self):
        """Wait until a request has looked at its account more often than one that goes ahead."""
        enough = self.reads + 5
        while self.reads < enough:
            await asyncio.sleep(0.01)


async def test_spending_leaves_the_window_as_it_came():
    store = Clock()
    agent = agent_with(dime(), Budget(0.25, window=1000), store=store)
    for later, allowed in (0, 1), (600, 1), (300, 0), (120, 1), (100, 0):
        store.now += later
        assert await completed(agent, 1, **S) == allowed


async def test_a_long_account_is_read_from_its_latest_balance():
    store = Process()
    agent = agent_with(dime(), Budget(10.05, per="user"), store=store)
    assert await completed(agent, 100) == 100
    store.entries_read = 0
    assert ending(await agent.run("Hi")) == LIMIT
    assert store.entries_read < 70


async def crowd(url, settings):
    async def slow(request):
        await asyncio.sleep(0.01)
        return reply("Hi")

    budget = Budget(0.55, per="user")
    async with agent_with(dime(then=slow), budget, store=url, settings=settings) as agent:
        results = await asyncio.gather(*(agent.run("Hi") for _ in range(12)))
    return [result.reason for result in results]


def crowd_sync(url):
    return asyncio.run(crowd(url, None))


@pytest.mark.parametrize("settings", [None, DIME])
async def test_turns_at_once_cannot_pass_it_together(settings):
    assert sorted(await crowd("memory://", settings)) == ["completed"] * 5 + ["limit"] * 7


def test_processes_cannot_pass_it_together(shared_store_url):
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        reasons = [r for some in pool.map(crowd_sync, [shared_store_url] * 3) for r in some]
    assert sorted(reasons) == ["completed"] * 5 + ["limit"] * 31


async def test_far_from_the_limit_requests_run_at_once_and_stream():
    everyone = asyncio.Barrier(8)

    async def together(request):
        await everyone.wait()
        return reply("Many words that come in several pieces.")

    agent = agent_with(model(then=together), Budget(100, per="user"))
    for events in await asyncio.gather(*(collect(agent.stream("Hi")) for _ in range(8))):
        assert sum(event.type == "text_delta" for event in events) > 1


async def test_a_reservation_lasts_while_its_worker_lives_and_no_longer():
    store, gate = Clock(), Gate()
    budget, process = Budget(0.15, per="user", lease_seconds=0.06), Process(store)
    worker = agent_with(dime(gate.line(reply("Hi"))), budget, store=process, settings=DIME)
    other = agent_with(dime(), budget, store=Polled(store), settings=DIME)
    await worker.start("Hi")
    await gate.reached.wait()
    store.now += 100
    for _ in range(2):  # the first may have been decided on before the time changed
        store.appended.clear()
        await store.appended.wait()
    waiting = await other.start("Hi")
    await other.store.polled()
    assert not other.model.requests
    process._check = fail
    store.now += 100
    assert (await waiting.result()).reason == "completed"
    assert ending(await other.run("Hi")) == LIMIT
    del process._check
    await worker.aclose(timeout=0)


def fail():
    raise StoreError("away")


async def test_a_failed_request_costs_nothing_and_a_cancelled_one_its_input():
    gate, by_input = Gate(), Price(100, 0)
    script = [ModelError("down")] * 2 + [gate.line("Hi")]
    agent = agent_with(
        counting(model(*script, price=by_input), lambda _: 1000), Budget(0.15, "user")
    )
    turn = await agent.start("word " * 800, **S)  # a thousand tokens, and so ten cents
    await gate.reached.wait()
    await agent.cancel("s")
    assert (await turn.result()).reason == "cancelled"
    assert ending(await agent.run("word " * 800)) == LIMIT


async def test_a_model_with_no_price_is_refused_and_a_free_one_is_not_limited():
    agent = agent_with(model(id="ollama:qwen"), Budget(0))
    with pytest.raises(InvalidInput, match=r"ollama:qwen.*no known price"):
        await agent.run("Hi")
    assert not agent.model.requests
    agent.model.price = Price(0, 0)
    assert await completed(agent, 1) == 1


async def test_it_counts_the_model_that_a_later_middleware_chose():
    class Router(Middleware):
        hold = None

        async def on_model_call(self, ctx, request, next):
            return await next(request.replace(model=dime()))

    assert await completed(agent_with(model(), Budget(0.25), Router()), 3, **S) == 2


@pytest.mark.parametrize("own", [[], [Budget(0.35)], [Budget(5)]])
async def test_a_subagent_that_hits_it_ends_the_turn_and_cuts_no_tool_off(shop, own):
    class Release(Middleware):
        def on_finish(self, ctx):
            shop.gate.opened.set()

    busy = dime(then=reply(call("lookup")))
    clerk = agent_with(busy, Release(), *own, name="clerk", tools=shop.tools)
    first = reply(call("slow"), call("clerk", task="Look"))
    agent = agent_with(dime(first), Budget(0.35), tools=[clerk, *shop.tools])
    result = await agent.run("Hi", **S)
    assert (ending(result), result.usage.requests) == (LIMIT, 3)
    assert await statuses(agent) == [("slow", "ok"), ("clerk", "error")]


async def test_it_covers_an_agent_that_is_handed_the_conversation():
    billing = agent_with(dime(), name="billing")
    desk = agent_with(dime(reply(call("transfer_to_billing"))), Budget(0.35), handoffs=[billing])
    assert await completed(desk, 4, **S) == 2
    assert (await desk.usage("s")).requests == 3


async def test_it_covers_a_subagent_in_the_background(shop):
    clerk = agent_with(dime(then=reply(call("lookup"))), name="clerk", tools=shop.tools)
    tools = [clerk.as_tool(background=True)]
    first = dime(reply(call("clerk", task="Look")))
    async with agent_with(first, Budget(0.55), tools=tools) as agent:
        await agent.run("Hi", **S)
    assert len(first.requests) + len(clerk.model.requests) == (await agent.usage()).requests == 5


async def test_side_requests_count_and_end_the_turn():
    agent = agent_with(dime(), Summaries(), Budget(0.25))
    assert await completed(agent, 1, **S) == 1
    assert ending(await agent.run("Hi", **S)) == LIMIT
    assert len(agent.model.requests) == 2


async def test_a_tools_side_request_ends_the_turn():
    async def think(ctx: Context) -> str:
        return (await ask(ctx, dime(), "thought")).text

    agent = agent_with(dime(reply(call("think"))), Budget(0.15), tools=[think])
    assert ending(await agent.run("Hi", **S)) == LIMIT
    assert await statuses(agent) == [("think", "error")]


class Review(Middleware):
    def __init__(self, model):
        self.model = model

    async def on_output(self, ctx, text):
        await ask(ctx, self.model, "review")
        return text


async def test_nothing_passes_a_guard_that_cannot_ask():
    agent = agent_with(dime(), Moderation(dime()), Review(dime()), Budget(0.45), settings=DIME)
    assert await completed(agent, 1, **S) == 1
    assert ending(await agent.run("Second", **S)) == LIMIT
    assert ending(await agent.run("Third", **S)) == LIMIT
    with pytest.raises(LimitReached, match="dollar budget"):
        await agent.steer("Fourth", **S)
    assert await texts(agent) == ["Hi", "Done.", "Second"]

    agent = agent_with(dime(), Review(dime()), Budget(0.25), settings=DIME)
    assert await completed(agent, 1, **S) == 1
    agent = agent_with(dime(), Review(dime()), Budget(0.35), settings=DIME, store=agent.store)
    assert ending(await agent.run("Again", **S)) == LIMIT
    assert await texts(agent) == ["Hi", "Done.", "Again"]


@pytest.mark.parametrize(
    "options",
    [
        {"dollars": "5"},
        {"dollars": -1},
        {"window": 0},
        {"window": "1d"},
        {"per": ""},
        {"tool_fees": -1},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        Budget(**{"dollars": 1} | options)


def talker(tokens, longest=None, id="own:talker"):
    """It says this many tokens, at ten dollars a million, unless it is given a limit."""

    def talk(request):
        limit = request.settings.max_tokens
        if longest and limit and limit > longest:
            raise ModelError(f"max_tokens is too large: {limit}.", "bad_request", status=400)
        said = min(tokens, limit or tokens)
        finish = "stop" if said == tokens else "length"
        return reply("So it began.", usage=Usage(5, said)).replace(finish=finish)

    return model(id=id, price=Price(2, 10), then=talk)


@pytest.mark.parametrize("dollars", [[0.05], [0.05, 0.3], [0.3, 0.05]])
@pytest.mark.parametrize("names", ["aa", "ab"])
async def test_a_long_reply_is_cut_off_where_the_money_ends(dollars, names):
    budgets = [Budget(each, name=name) for each, name in zip(dollars, names, strict=False)]
    agent = agent_with(talker(100_000), *budgets)
    result = await agent.run("Hi", **S)
    assert ending(result) == ("limit", names[dollars.index(0.05)])
    assert 0.049 < result.usage.cost <= 0.05
    assert await texts(agent) == ["Hi", "So it began."]


@pytest.mark.parametrize(
    "extra", [{"max_completion_tokens": 9000}, {"generationConfig": {"maxOutputTokens": 9000}}]
)
async def test_a_limit_in_extra_must_fit_too(extra):
    for dollars, turns in (0.05, 0), (0.1, 1):
        agent = agent_with(talker(50), Budget(dollars), settings=Settings(extra=extra))
        assert await completed(agent, 1) == turns


async def test_a_request_whose_limit_extra_takes_out_needs_room_for_the_longest_reply():
    settings = Settings(extra={"max_completion_tokens": None})
    for dollars, turns in (1, 0), (2, 1):
        agent = agent_with(talker(50), Budget(dollars), settings=settings)
        assert await completed(agent, 1) == turns


async def test_a_script_counts_what_it_will_report():
    for tokens, reason in (400, "completed"), (600, "limit"):
        scripted = model(then=reply("OK", usage=Usage(tokens, 1)), price=Price(100, 0))
        assert (await agent_with(scripted, Budget(0.05)).run("word " * 200)).reason == reason


async def test_a_count_that_raises_lets_nothing_through():
    broken = counting(reader(4), lambda _: 1 / 0)
    assert ending(await agent_with(broken, Budget(0.05)).run("word " * 200)) == LIMIT


async def test_long_replies_at_once_cannot_pass_it_together():
    agent = agent_with(talker(100_000), Budget(2.5, per="user"))
    await asyncio.gather(*(agent.run("Hi") for _ in range(12)))
    assert 1 < (await agent.usage()).cost <= 2.5


async def test_a_small_budget_pays_for_many_short_replies_and_a_large_one_sets_no_limit():
    assert await completed(agent_with(talker(50), Budget(0.005)), 12, **S) == 9
    agent = agent_with(talker(50), Budget(5))
    await agent.run("Hi")
    assert agent.model.requests[0].settings.max_tokens is None


async def test_a_reply_as_long_as_qwens_longest_cannot_pass_it():
    assert (await agent_with(talker(131_072), Budget(1.3)).run("Hi")).usage.cost <= 1.3


async def test_a_limit_above_the_models_own_is_lowered_once():
    agent = agent_with(talker(50, longest=8192, id="own:brief"), Budget(1))
    assert await completed(agent, 2, **S) == 2
    limits = [request.settings.max_tokens for request in agent.model.requests]
    assert limits == [32_000, 16_384, 8192, 8192]


async def test_replies_that_a_provider_does_not_count_are_estimated():
    uncounted = Reply.of("word " * 1000)  # at least a thousand tokens

    class Uncounting(Model):
        id, price = "uncounting", Price(input=0, output=100)

        async def generate(self, request, deltas):
            return uncounted

    agent = Agent(Uncounting(), middleware=[Budget(0.5, per="user")], store="memory://")
    assert 1 <= await completed(agent, 20) <= 5


def reader(bytes_per_token, price=Price(100, 0), wait=asyncio.sleep, counts=False):  # noqa: B008
    """It is paid for its input, which its tokenizer cuts so finely."""

    def count(request):
        return sum(len(message.text.encode()) for message in request.messages) // bytes_per_token

    async def read(request):
        await wait(0.01)
        return reply("OK", usage=Usage(count(request), 1, 0, count(request)))

    scripted = model(id="own:reader", price=price, then=read)
    return counting(scripted, count) if counts else scripted


@pytest.mark.parametrize("text", ["word" * 250, "7" * 1000, "🦆" * 250], ids=list("abc"))
async def test_dense_text_at_once_cannot_pass_it_together(text):
    agent = agent_with(reader(1), Budget(0.55, per="user"), settings=DIME)
    results = await asyncio.gather(*(agent.run(text) for _ in range(12)))
    assert sum(result.usage.cost for result in results) == pytest.approx(0.5)


@pytest.mark.parametrize("text", ["7" * 1000, "🦆" * 250, "a3f9" * 250], ids=list("abc"))
async def test_one_dense_message_cannot_pass_it(text):
    assert ending(await agent_with(reader(1), Budget(0.09)).run(text)) == LIMIT


async def test_it_allows_for_the_price_of_writing_to_a_cache():
    agent = agent_with(reader(1, Price(100, 0, cache_write=125)), Budget(0.11))
    assert ending(await agent.run("7" * 1000)) == LIMIT


async def test_what_the_provider_has_counted_is_not_estimated_again():
    agent = agent_with(reader(4), Budget(1.3))
    assert (await agent.run("7" * 10_000, **S)).usage.cost == pytest.approx(0.25)
    assert await completed(agent, 6, **S) == 4


async def test_documents_at_once_cannot_pass_it_together():
    async def read(request):
        await asyncio.sleep(0.01)
        return reply("OK", usage=Usage(100_000, 1))

    agent = agent_with(model(price=Price(2, 0), then=read), Budget(0.5, per="user"))
    document = Media("application/pdf", url="https://example.com/a.pdf")
    await asyncio.gather(*(agent.run(Message.user("Read", document)) for _ in range(12)))
    assert (await agent.usage()).requests == 2


async def test_a_turn_waits_for_money_that_is_only_reserved():
    short = reply("Hi", usage=Usage(5, 1))
    agent = agent_with(dime(then=short), Budget(0.15, per="user"), settings=DIME)
    results = await asyncio.gather(*(agent.run("Hi") for _ in range(8)))
    assert {result.reason for result in results} == {"completed"}


async def in_line(agent, text):
    turn = await agent.start(text, session=text)
    await agent.store.polled()
    return turn


async def test_requests_get_the_money_in_the_order_in_which_they_came_to_any_worker():
    store, gate, served = MemoryStore(), Gate(), []

    async def serve(request):
        served.append(request.messages[-1].text)
        await gate.hold()
        return reply("Hi", usage=Usage(5, 1))

    budget = Budget(0.15, per="user")
    busy, *others = (
        agent_with(dime(then=serve), budget, store=Polled(store), settings=DIME) for _ in range(4)
    )
    chatter = asyncio.create_task(completed(busy, 3))
    await gate.reached.wait()
    turns = [await in_line(agent, text) for agent, text in zip(others, "abc", strict=True)]
    gate.opened.set()
    await asyncio.gather(chatter, *(turn.result() for turn in turns))
    assert served == ["Hi", "a", "b", "c", "Hi", "Hi"]


@pytest.mark.parametrize("dies", [False, True])
async def test_a_request_that_leaves_the_line_holds_nobody_up_and_costs_nothing(dies):
    store, gate, budget = Clock(), Gate(), Budget(0.15, per="user")
    first = dime(gate.line(reply("Hi", usage=Usage(5, 1))))
    agent = agent_with(first, budget, store=store, settings=DIME)
    worker = agent_with(dime(), budget, store=Polled(store), settings=DIME)
    running = await agent.start("Hi")
    await gate.reached.wait()
    await in_line(worker, "s")
    if dies:
        worker.store._check = fail
        store.now += 100
    else:
        await worker.cancel("s")
    gate.opened.set()
    await running.result()
    assert await completed(agent, 2) == 1
    await worker.aclose(timeout=0)


async def test_it_can_be_spent_to_the_cent():
    assert await completed(agent_with(dime(), Budget(0.3), settings=DIME), 4, **S) == 3


async def test_guards_at_once_cannot_pass_it_together():
    budget = Budget(1, per="user")
    agent = agent_with(talker(50), Review(talker(100_000)), budget, settings=DIME)
    await asyncio.gather(*(agent.run("Hi") for _ in range(12)))
    assert 0.6 < (await agent.usage()).cost <= 1


async def test_a_reply_counts_though_its_guard_fails():
    broken = dime(then=ModelError("No", "bad_request"))
    agent = agent_with(dime(), Review(broken), Budget(0.35), settings=DIME)
    with pytest.raises(ModelError):
        await agent.run("Hi", **S)
    after = agent_with(dime(), Budget(0.35), settings=DIME, store=agent.store)
    assert await completed(after, 3, **S) == 2


async def test_a_middleware_within_it_cannot_spend_what_its_request_has_reserved():
    class Asks(Middleware):
        hold, innermost = None, ("on_model_call",)

        async def on_model_call(self, ctx, request, next):
            if request.purpose == "step":
                await ask(ctx, request.model, "check")
            return await next(request)

    agent = agent_with(dime(then=Reply.of("word" * 100)), Budget(0.15), Asks())
    assert ending(await agent.run("Hi")) == LIMIT
    assert not agent.model.requests
    agent = agent_with(dime(), Budget(200), Asks())
    assert await completed(agent, 1) == 1


@pytest.mark.parametrize("budgets", [[0.35], [5, 0.35], [0.35, 5]])
@pytest.mark.parametrize("names", ["aa", "ab"])
async def test_a_middleware_within_it_pays_for_each_attempt(budgets, names):
    class Twice(Middleware):
        innermost = ("on_model_call",)

        async def on_model_call(self, ctx, request, next):
            await next(request)
            return await next(request)

    budgets = [Budget(each, name=name) for each, name in zip(budgets, names, strict=False)]
    agent = agent_with(dime(), *budgets, Twice(), settings=DIME)
    assert await completed(agent, 3, **S) == 1
    assert len(agent.model.requests) == 3


async def test_a_request_that_another_budget_refuses_costs_nothing():
    tenant = Budget(0.25, per="user", name="wide")
    agent = agent_with(reader(1), tenant, Budget(0.01))
    for _ in range(12):
        assert ending(await agent.run("7" * 1000)) == LIMIT


async def test_budgets_in_either_order_never_wait_for_each_other():
    class Meet(Middleware):
        hold, innermost, both = None, ("on_model_call",), asyncio.Barrier(2)

        async def on_model_call(self, ctx, request, next):
            await self.both.wait()
            return await next(request)

    a, b = (Budget(0.15, per="user", name=name) for name in "ab")
    first = agent_with(dime(), a, Meet(), b, settings=DIME)
    second = agent_with(dime(), b, Meet(), a, settings=DIME, store=first.store)
    results = await asyncio.gather(first.run("Hi"), second.run("Hi"))
    assert sorted(result.reason for result in results) == ["completed", "limit"]


async def test_a_reply_that_is_cancelled_costs_what_it_had_streamed():
    class Endless(Model):
        id, price = "endless", Price(0, 1000)

        async def generate(self, request, deltas):
            deltas.text("word" * 100)
            await gate.hold()

    gate = Gate()
    agent = agent_with(Endless(), Budget(0.15), settings=DIME)
    turn = await agent.start("Hi", **S)
    await gate.reached.wait()
    await agent.cancel("s")
    assert (await turn.result()).reason == "cancelled"
    gate.opened.set()
    assert ending(await agent.run("Hi", **S)) == LIMIT


@pytest.mark.parametrize("window", [None, 100_000])
async def test_the_request_of_a_worker_that_died_costs_its_input(window):
    store, gate, budget = Clock(), Gate(), Budget(0.15, per="user", window=window)
    process, text = Process(store), "word " * 800  # a thousand tokens, and so ten cents
    slow = reader(4, wait=lambda _: gate.hold(), counts=True)
    worker = agent_with(slow, budget, store=process)
    await worker.start(text)
    await gate.reached.wait()
    process._check = fail
    other = agent_with(reader(4, counts=True), budget, store=store)
    for _ in range(2):  # while its reservation is kept, and after a checkpoint has dropped that
        store.now += 3000
        assert await completed(other, 40) == 40
        assert ending(await other.run(text)) == LIMIT
    store.now += 200_000
    assert (await other.run(text)).reason == ("completed" if window else "limit")
    del process._check
    await worker.aclose(timeout=0)
