"""`replay`, and a stored conversation as a test."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, TypedDict, Unpack

from turnlog.agent import Agent
from turnlog.errors import InvalidInput
from turnlog.feed.projection import Progress
from turnlog.models.protocol import Model
from turnlog.replaying.batch import Batch
from turnlog.replaying.report import Report
from turnlog.runtime.inputs import Time, key_of
from turnlog.sessions import Sessions
from turnlog.stores.protocol import Key
from turnlog.sync import block_on
from turnlog.verbs.connected import DEFAULT_USER
from turnlog.verbs.filters import query_of


class Comparison(TypedDict, total=False):
    """How `replay` and `replay_test` compare turns.

    Attributes:
        ignore: Arguments that need not match, such as free text. Each is `"tool.argument"`, or
            `"tool"` for all of a tool's.
        judge: A model that compares what the two turns said in the end. Without one, text is
            not compared.
        repeat: The most runs of a turn that differs. If one is the same, the turn only `varies`.
    """

    ignore: Collection[str]
    judge: str | Model | None
    repeat: int


async def replay(
    agent: Agent[Any, Any],
    source: Sessions,
    *,
    session: str | None = None,
    user: str | None = None,
    labels: Mapping[str, str | int] | None = None,
    since: Time | None = None,
    limit: int | None = None,
    concurrency: int = 8,
    max_cost: float | None = None,
    progress: Progress | None = None,
    **comparison: Unpack[Comparison],
) -> Report:
    """Run stored turns again under an agent, each from its true past, and report what differs.

    The agent's model and middleware run. No tool does, and neither store is written.

    Args:
        agent: The agent with your new prompt, model or middleware.
        source: The sessions to read. It may be the agent itself.
        session: Only this session, of `user` or else of the default user.
        user: Only this user's sessions.
        labels: Only sessions that have all of these labels.
        since: Only turns that began at this time or later.
        limit: Only so many sessions, the latest first.
        concurrency: How many sessions are replayed at once.
        max_cost: Dollars after which no further turn is begun.
        progress: Called with the number of sessions done, and of all.
        **comparison: `ignore`, `judge` and `repeat`, which `Comparison` describes.

    Returns:
        Each turn with its difference, if any, and the cost before and after.

    Raises:
        InvalidInput: An argument is wrong.
        UnknownSession: `session` does not exist.
        ModelError: The provider refuses the key, or its quota is used up.
        TypeError: A keyword is unknown.

    Examples:
        ```python
        old = Agent(ScriptedModel("Hello!"))
        await old.run("Hi")
        assert (await replay(Agent(ScriptedModel("Good day!")), old)).passed
        ```
    """
    if strange := comparison.keys() - Comparison.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {strange.pop()!r}.")
    if not (isinstance(agent, Agent) and isinstance(source, Sessions)):
        raise InvalidInput("replay takes an Agent, and then a Sessions such as Sessions(url).")
    repeat, judge = comparison.get("repeat", 1), comparison.get("judge")
    ignore = comparison.get("ignore", ())
    for name, number in {"concurrency": concurrency, "repeat": repeat, "limit": limit}.items():
        if not ((type(number) is int and number > 0) or (name == "limit" and number is None)):
            raise InvalidInput(f"{name} must be a whole number above 0, not {number!r:.80}.")
    if not (max_cost is None or (isinstance(max_cost, int | float) and 0 < max_cost < math.inf)):
        raise InvalidInput(f"max_cost must be a number of dollars above 0, not {max_cost!r:.80}.")
    query = query_of({"user": user, "labels": labels, "since": since})
    if session is not None:
        key = key_of(DEFAULT_USER if user is None else user, session)
        async with source._logs.reading(key) as log:
            keys = [key] if query.labels.items() <= log.state.labels.items() else []
    else:
        keys = []
        async with aclosing(source._logs.scan(query)) as found:
            async for info in found:
                keys.append(Key(info.user, info.session))
                if len(keys) == limit:
                    break
    batch = Batch(
        config=agent._config,
        store=source.store,
        since=query.since,
        copies=session is not None,
        ignore={ignore} if isinstance(ignore, str) else set(ignore),
        judge=None if judge is None else agent._config.models.get(judge),
        repeat=repeat,
        max_cost=max_cost,
        progress=progress,
    )
    return await batch.run(list(dict.fromkeys(keys)), concurrency)


def replay_test(
    agent: Agent[Any, Any], export: str | os.PathLike[str], **comparison: Unpack[Comparison]
) -> Callable[[], None]:
    """Make a pytest case that fails if the agent no longer does what it did in a session.

    Give it a name that pytest collects: `test_refund = replay_test(agent, "refund.jsonl")`.

    Args:
        agent: The agent to test.
        export: The path of a file that `turnlog export` wrote.
        **comparison: `ignore`, `judge` and `repeat`, which `Comparison` describes.

    Returns:
        The test function.
    """

    async def replayed(data: bytes) -> Report:
        async with Sessions("memory://") as source:
            await source.restore(data)
            (info,) = await source.sessions()
            return await replay(agent, source, session=info.session, user=info.user, **comparison)

    def test() -> None:
        __tracebackhide__ = True
        data = Path(export).read_bytes()
        if not (report := block_on(lambda: replayed(data))).passed:
            raise AssertionError(str(report))

    return test
