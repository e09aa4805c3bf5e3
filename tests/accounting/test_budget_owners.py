"""Whose money a budget counts, and whose turn it ends."""

import pytest

from tests.accounting.models import agent_with, dime, reply
from tests.accounting.test_budget import LIMIT, completed, ending
from tests.kit import S
from turnlog import Batch, Key, Middleware
from turnlog.harness import Budget
from turnlog.testing import call

SUPPORT = {"labels": {"team": "support"}}


async def test_two_tenants_teams_of_one_name_have_a_budget_each():
    agent = agent_with(dime(), Budget(0.25, per="team"))
    acme, globex = (agent.scoped({"tenant": name}) for name in ("acme", "globex"))
    assert await completed(acme, 3, **S, **SUPPORT) == 2
    assert await completed(acme, 1, user="ana", **SUPPORT) == 0
    assert await completed(agent, 1, **S) == 0  # whoever goes on with the session
    assert await completed(globex, 3, **SUPPORT) == 2
    assert await completed(agent, 3, **SUPPORT) == 2


@pytest.mark.parametrize(
    ("scope", "turns"),
    [(None, 1), ({"team": "support"}, 1), ({"team": "support", "desk": "2"}, 1), ({"t": "a"}, 3)],
)
async def test_a_labels_stored_account_counts_where_it_is_known_whose_it_is(scope, turns):
    agent = agent_with(dime(), Budget(0.35, per="team"))
    key = Key("\0budget", "3b35252ef77cc876", "budget_b0529390d9cc7c39")
    await agent.store.append(key, Batch("log", 0, [b'{"id":"a","cost":0.2}']))
    assert await completed(agent.scoped(scope) if scope else agent, 4, **SUPPORT) == turns


def delegating(to, *middleware, **options):
    script = dime(reply(call(to.name, task="Look")))
    return agent_with(script, *middleware, tools=[to], **options)


def clerk(shop, *middleware):
    return agent_with(dime(then=reply(call("lookup"))), *middleware, name="clerk", tools=shop.tools)


def told(agent):
    [result] = agent.model.requests[-1].messages[-1].results
    return result.status, result.output


@pytest.mark.parametrize("parents", [[], [Budget(5)], [Budget(5, name="clerk's")]])
async def test_a_subagents_own_budget_ends_only_the_subagent(shop, parents):
    agent = delegating(clerk(shop, Budget(0.25, name="clerk's")), *parents)
    result = await agent.run("Hi")
    assert (result.reason, result.text) == ("completed", "Done.")
    status, output = told(agent)
    assert status == "error"
    assert "ended as limit (clerk's)" in output
    assert "lookup" in output


async def test_a_budget_ends_the_turns_up_to_that_of_its_own_agent(shop):
    manager = delegating(clerk(shop), Budget(0.25), name="manager")
    agent = delegating(manager)
    assert (await agent.run("Hi")).reason == "completed"
    assert len(manager.model.requests) == 1
    assert "ended as limit (dollar budget)" in told(agent)[1]


async def test_a_budget_that_both_list_ends_the_parents_turn(shop):
    manager = delegating(clerk(shop, Budget(0.35)), name="manager")
    assert ending(await delegating(manager, Budget(0.35)).run("Hi")) == LIMIT


class NoLookups(Middleware):
    async def on_acting(self, ctx, call, next):
        return ctx.limit("lookups") if call.name == "lookup" else await next(call)


async def test_a_limit_of_ones_own_reaches_as_far_as_a_stop(shop):
    assert (await delegating(clerk(shop, NoLookups())).run("Hi")).reason == "completed"
    assert ending(await delegating(clerk(shop), NoLookups()).run("Hi")) == ("limit", "lookups")
