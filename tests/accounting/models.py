"""Models whose requests have known costs, and middleware that makes side requests."""

from turnlog import Agent, Message, Middleware, Price, Reply, Request, Text, Usage
from turnlog.testing import ScriptedModel

TOKENS = Usage(900, 100)
GPT_4O = 900 * 2.5e-6 + 100 * 10e-6  # by OpenAI's price list


def reply(*parts, usage=TOKENS):
    return Reply(tuple(Text(part) if isinstance(part, str) else part for part in parts), usage)


def model(*script, id="openai:gpt-4o", price=None, then=reply("Done.")):  # noqa: B008
    scripted = ScriptedModel(*script, then=then)
    scripted.id, scripted.price = id, price
    return scripted


def dime(*script, **options):
    """Each of its replies costs ten cents."""
    return model(*script, id="own:dime", price=Price(0, 1000), **options)


def agent_with(model, *middleware, **options):
    return Agent(model, middleware=middleware, **{"store": "memory://"} | options)


async def ask(ctx, model, purpose):
    return await ctx.ask(Request(model, "", [Message.user("Well?")], purpose=purpose))


class Moderation(Middleware):
    """Asks a model about each message, and blocks those that are rude."""

    def __init__(self, model):
        self.model = model

    async def on_input(self, ctx, message):
        await ask(ctx, self.model, "moderation")
        return ctx.stop("rude") if "rude" in message.text else message


class Summaries(Middleware):
    """Makes one side request before each step."""

    async def on_reasoning(self, ctx, request, next):
        if request.purpose == "step":
            await ask(ctx, request.model, "summary")
        return await next(request)
