"""Requests wait out a rate limit together, and in order. Time here passes without waiting."""

import asyncio
import selectors
from collections import Counter

import pytest

from tests.models.mock import Fail
from turnlog import Agent, Message, ModelError
from turnlog.models import Deltas, Fallback, Model, Reply, Request, Retry
from turnlog.models.rates import QUEUES


class Hurried(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "nothing is left that could wake a request"
        self.now += timeout
        return super().select(0)


def hurried(work):
    """The result of some work, and the seconds that it would have taken."""
    clock = Hurried()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        result = runner.run(work)
    assert QUEUES == {}
    return result, clock.now


class Limited(Model):
    """Takes `allowed` requests in each `window` of seconds, and never the one called `huge`."""

    id = "test:limited"

    def __init__(self, allowed, window=1, hint=None, latency=0.02):
        self.allowed, self.window, self.hint, self.latency = allowed, window, hint, latency
        self.seen, self.served = Counter(), []

    async def generate(self, request, deltas):
        window, text = asyncio.get_running_loop().time() // self.window, request.messages[0].text
        self.seen[window] += 1
        if self.seen[window] > self.allowed or text == "huge":
            await asyncio.sleep(self.latency)
            raise ModelError("Slow down.", "rate", status=429, retry_after=self.hint)
        self.served.append(text)
        await asyncio.sleep(2)
        return Reply.of(text)


async def asks(model, text, after=0):
    await asyncio.sleep(after)
    request = Request(model, "", [Message.user(str(text))])
    return await model.answer(request, lambda r: r.model.generate(r, Deltas()))


async def crowd(model, texts, spacing=0):
    asking = [asks(model, text, at * spacing) for at, text in enumerate(texts)]
    return await asyncio.gather(*asking, return_exceptions=True)


@pytest.mark.parametrize("hint", [1, None])
@pytest.mark.parametrize("latency", [0.02, 0.4])
def test_a_crowd_gets_through_near_the_limit_without_hammering(hint, latency):
    model = Limited(50, hint=hint, latency=latency)

    replies, seconds = hurried(crowd(model, range(500)))

    assert [reply.text for reply in replies] == list(map(str, range(500)))
    assert seconds < 25
    assert model.seen.total() < 3 * 500


def test_newcomers_do_not_pass_those_who_wait():
    model = Limited(20, hint=1)
    hurried(crowd(model, range(400), spacing=0.01))
    assert max(abs(at - int(text)) for at, text in enumerate(model.served)) <= 20
    assert len(model.served) == 400


@pytest.mark.parametrize("hint", [1, None])
@pytest.mark.parametrize("count", [4, 40])
def test_a_limit_on_each_minute_is_outlasted(hint, count):
    model = Limited(3, window=60, hint=hint)
    hurried(crowd(model, range(count)))
    assert len(model.served) == count


def test_a_limit_that_never_lifts_fails_everyone_together():
    model = Limited(0)

    errors, seconds = hurried(crowd(model, range(200)))

    assert {error.kind for error in errors} == {"rate"}
    assert len(set(map(id, errors))) == 200
    assert 60 < seconds < 130
    assert model.seen.total() < 230


def test_a_request_that_can_never_pass_fails_alone():
    model = Limited(5)
    (error, *replies), _ = hurried(crowd(model, ["huge", *range(50)]))
    assert (error.kind, {type(reply) for reply in replies}) == ("rate", {Reply})


def test_one_attempt_means_no_waiting():
    model = Limited(0)
    model.retry = Retry(attempts=1)
    hurried(crowd(model, [1]))
    assert model.seen.total() == 1


def test_cancelled_requests_leave_the_queue():
    model = Limited(5, hint=1)

    async def work():
        tasks = [asyncio.create_task(asks(model, number)) for number in range(40)]
        await asyncio.sleep(0.5)
        for task in tasks[5:35]:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    hurried(work())
    assert model.served == list(map(str, [*range(5), *range(35, 40)]))


def test_a_fallback_whose_models_are_all_limited_waits_too():
    first, second = Limited(20), Limited(20)
    hurried(crowd(Fallback(first, second), range(300)))
    assert len(first.served) + len(second.served) == 300
    assert second.served


async def test_sessions_outlast_many_refusals_over_http(provider):
    provider.default = lambda r: Fail(429, headers={"Retry-After": "0"}) if r.number < 45 else "Hi."
    model = provider.model(retry=Retry(delay=0.001, max_delay=0.01, rate_attempts=50))
    async with Agent(model, store="memory://") as agent:
        results = await asyncio.gather(*[agent.run("Hello") for _ in range(10)])
    assert {result.text for result in results} == {"Hi."}
