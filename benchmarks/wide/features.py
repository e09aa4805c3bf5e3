"""The features that are timed through each interface, each at a usual size and at ten times it."""

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchmarks.script import INSTRUCTIONS, Plan, lookup
from turnlog import (
    Agent,
    Context,
    Media,
    Message,
    Middleware,
    Price,
    Redact,
    Source,
    Tool,
    models,
    tool,
)

PRICE = Price(input=1, output=4)
PAGE = 'Line 7: the "quick" brown fox, 你好, and a tab\there.\n'


@dataclass(frozen=True)
class Case:
    """A turn, and the agent that runs it.

    Attributes:
        options: Keywords for `Agent`. Its `tools` are in addition to `lookup`.
        earlier: What the session holds before the turn.
        goes_on: Its calls' results may come after the turn, and the turns that they wake count too.
    """

    plan: Plan = field(default_factory=Plan)
    protocol: str = "OpenAIChat"
    options: dict[str, Any] = field(default_factory=dict)
    earlier: Sequence[Message] = ()
    goes_on: bool = False

    def agent(self, url: str, store: Any = "memory://") -> Agent:
        """The agent, which asks the mock at `url`."""
        model = getattr(models, self.protocol)("mock", base_url=url, api_key="none", price=PRICE)
        tools = [lookup, *self.options.get("tools", ())]
        options = {"store": store} | self.options | {"tools": tools}
        return Agent(model, instructions=INSTRUCTIONS, **options)


class Feature(NamedTuple):
    """`title` has a place for the size. `case` takes the size and the mock's address."""

    title: str
    size: int
    case: Callable[[int, str], Case]


class Passing(Middleware):
    """Takes part at all six positions, and changes nothing."""

    async def on_agent(self, ctx, inputs, next):
        return await next(inputs)

    async def on_system_prompt(self, ctx, prompt):
        return prompt

    async def on_reasoning(self, ctx, request, next):
        return await next(request)

    async def on_model_call(self, ctx, request, next):
        return await next(request)

    async def on_acting(self, ctx, call, next):
        return await next(call)

    async def after_acting(self, ctx, results):
        pass


def _using(function: Callable[..., Any], plan: Plan) -> Case:
    return Case(plan, options={"tools": [tool(function, name=plan.tool)]})


def _protocol(name: str) -> Feature:
    return Feature(f"`{name}`, {{}} tokens", 200, lambda n, _: Case(Plan(tokens=n), name))


def _sync_tools(count: int, url: str) -> Case:
    def find(order: str) -> str:
        return order

    return _using(find, Plan("find", calls=count))


def _many_tools(count: int, url: str) -> Case:
    async def search(
        query: str, tags: list[str], kind: Literal["order", "invoice"] = "order", limit: int = 10
    ) -> str:
        """Search the records of one department, and return the best matches first."""
        return query

    tools: list[Tool] = [tool(search, name=f"search_{number}") for number in range(count - 1)]
    return Case(Plan(tools=count), options={"tools": tools})


def _arguments(kilobytes: int, url: str) -> Case:
    async def save(order: str) -> str:
        if len(order) < kilobytes * 1000:
            raise ValueError("the argument was cut short")
        return "The whole of the argument was saved, and nothing was left out of it."

    return _using(save, Plan("save", calls=1, padding=kilobytes * 1000, result=60))


def _result(megabytes: int, url: str) -> Case:
    text = PAGE * (megabytes * 10**6 // len(PAGE.encode()))

    async def fetch(order: str) -> str:
        return text

    return _using(fetch, Plan("fetch", calls=1, result=len(text)))


def _images(count: int, url: str) -> Case:
    images = [Media("image/png", random.Random(seed).randbytes(200_000)) for seed in range(count)]
    pairs = [(Message.user("See this.", image), Message.assistant("I see.")) for image in images]
    return Case(Plan(images=count), earlier=[message for pair in pairs for message in pair])


def _approvals(count: int, url: str) -> Case:
    return _using(tool(lookup, approval=True), Plan("refund", calls=count, result=60))


def _middleware(count: int, url: str) -> Case:
    return Case(options={"middleware": [Passing() for _ in range(count)]})


def _tracing(count: int, url: str) -> Case:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider

    from turnlog.observe import OpenTelemetry

    meters = MeterProvider([InMemoryMetricReader()])
    tracing = OpenTelemetry(tracer_provider=TracerProvider(), meter_provider=meters)
    return Case(Plan(calls=count), options={"middleware": [tracing]})


def _compaction(count: int, url: str) -> Case:
    from turnlog.harness import Compaction

    return Case(Plan(calls=count), options={"middleware": [Compaction()]})


def _subagents(count: int, url: str) -> Case:
    child = Case(options={"name": "delegate"}).agent(url)
    return Case(Plan("delegate", calls=count, result=90), options={"tools": [child]})


def _redaction(tokens: int, url: str) -> Case:
    return Case(Plan(tokens=tokens), options={"middleware": [Redact()]})


def _budget(count: int, url: str) -> Case:
    from turnlog.harness import Budget

    budget = Budget(1e9, per="user", window=24 * 3600)
    return Case(Plan(calls=count), options={"middleware": [budget]})


def _encryption(count: int, url: str) -> Case:
    from turnlog.stores import Encrypted

    return Case(Plan(calls=count), options={"store": Encrypted("memory://", [os.urandom(32)])})


def _steps(count: int, url: str) -> Case:
    async def book(ctx: Context, order: str) -> str:
        for number in range(count):
            await ctx.step(f"leg {number}", lookup, order)
        return "Each of the steps was taken and stored, and none was left out of it."

    return _using(tool(book, resumable=True), Plan("book", calls=1, result=60))


def _sources(count: int, url: str) -> Case:
    async def search(order: str) -> list[Source]:
        return [Source(PAGE * 10, title=f"Page {n}", id=f"page-{n}") for n in range(count)]

    return _using(search, Plan("search", calls=1, result=len(PAGE) * 10 * count))


def _handoff(count: int, url: str) -> Case:
    team = [Case(options={"name": f"desk_{number}"}).agent(url) for number in range(count)]
    return Case(Plan("transfer_to_desk_0", calls=1, result=50), options={"handoffs": team})


def _background(count: int, url: str) -> Case:
    later = tool(lookup, name="ship", background=True)
    return Case(Plan("ship", calls=count), options={"tools": [later]}, goes_on=True)


def _timers(count: int, url: str) -> Case:
    async def remind(ctx: Context, order: str) -> str:
        await ctx.schedule(f"Ask whether {order} has arrived.", after=86_400, key=order)
        return await lookup(order)

    return _using(remind, Plan("remind", calls=count, result=60))


FEATURES = {
    "calls": Feature("{} calls in a step", 10, lambda n, _: Case(Plan(calls=n))),
    "sync-tools": Feature("{} calls of a sync tool", 10, _sync_tools),
    "chat": _protocol("OpenAIChat"),
    "responses": _protocol("OpenAIResponses"),
    "anthropic": _protocol("Anthropic"),
    "gemini": _protocol("Gemini"),
    "approvals": Feature("Suspend and resume, {} waiting", 3, _approvals),
    "middleware": Feature("{} middlewares at all six positions", 6, _middleware),
    "tracing": Feature("{} calls with tracing on, not exported", 10, _tracing),
    "compaction": Feature("{} calls with compaction on, not due", 10, _compaction),
    "subagents": Feature("{} sub-agents, each with a whole turn", 2, _subagents),
    "tools": Feature("{} tools", 20, _many_tools),
    "arguments": Feature("{} kB of arguments, in pieces of 16", 100, _arguments),
    "result": Feature("A result of {} MB", 1, _result),
    "images": Feature("{} images of 200 kB in the history", 5, _images),
    "redaction": Feature("`Redact`, {} tokens", 200, _redaction),
    "budget": Feature("{} calls under a user's budget", 10, _budget),
    "encryption": Feature("{} calls in an encrypted store", 10, _encryption),
    "steps": Feature("A tool with {} steps", 5, _steps),
    "sources": Feature("A result with {} sources", 10, _sources),
    "handoff": Feature("A hand-off to one of {} agents", 3, _handoff),
    "background": Feature("{} background calls, and the turns that they wake", 2, _background),
    "timers": Feature("{} calls that each set a timer", 3, _timers),
}
