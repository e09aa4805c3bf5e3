"""The options that commands share, and the store or agent that they open."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import click

from turnlog.agent import Agent
from turnlog.cli.target import load_agent
from turnlog.errors import InvalidInput
from turnlog.runtime.inputs import parse_labels
from turnlog.sessions import Sessions
from turnlog.stores import Encrypted, MemoryStore
from turnlog.stores.encrypted import require_keys
from turnlog.stores.protocol import Store
from turnlog.sync import block_on
from turnlog.verbs.connected import DEFAULT_USER

store_option = click.option(
    "--store",
    metavar="URL",
    help="By default the agent's own, else TURNLOG_STORE, else SQLite in .turnlog/.",
)
user_option = click.option(
    "--user", default=DEFAULT_USER, show_default=True, help="Whose session it is."
)
any_user_option = click.option("--user", help="Only this user's. By default everyone's.")
label_option = click.option(
    "--label",
    "labels",
    metavar="NAME:VALUE",
    multiple=True,
    callback=lambda ctx, param, pairs: parse_labels(pairs),
    help="Only sessions with this label. It may be repeated.",
)
scope_option = click.option(
    "--scope",
    metavar="NAME:VALUE",
    multiple=True,
    callback=lambda ctx, param, pairs: parse_labels(pairs),
    help="Only within the tenant that has this label. By default in all. It may be repeated.",
)
model_option = click.option("--model", metavar="PROVIDER:NAME", help="In place of the agent's.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
agent_option = click.option(
    "--agent",
    "target",
    metavar="MODULE:AGENT",
    help="The agent whose guards TEXT is to pass. It must be named if it has any.",
)
target_argument = click.argument("target", metavar="MODULE:AGENT")


class Duration(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    """A length of time with its unit, as `90s` or `30d`. Its value is in seconds."""

    name = "duration"
    _SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}

    def __init__(self, default_unit: str = "") -> None:
        self._default_unit = default_unit

    def convert(self, value: Any, param: Any, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", str(value).strip().lower())
        if not (match and (unit := match[2] or self._default_unit)):
            self.fail(f"{value!r} is not a number and a unit, as 90s, 15m, 12h or 30d.", param, ctx)
        return float(match[1]) * self._SECONDS[unit]


def moment(given: str | None, sessions: Sessions) -> str | float | None:
    """`--since` or `--until`. A length of time, as `7d`, is so long ago by the store's clock."""
    if given and given.strip().lower().endswith(tuple("smhdw")):
        now: float = sessions.sync.now()
        return now - Duration().convert(given, None, None)
    return given


def within(scope: dict[str, str], sessions: Sessions) -> Sessions:
    """The sessions that `--scope` reaches."""
    return sessions.scoped(scope) if scope else sessions


def is_in_memory(store: Store) -> bool:
    """Whether a store ends with this process."""
    return isinstance(store.store if isinstance(store, Encrypted) else store, MemoryStore)


@contextmanager
def opened_store(url: str | None, *, create: bool = False) -> Iterator[Sessions]:
    """The sessions of a store, which must exist unless `create` is set."""
    with _opened(sessions := Sessions(url), create):
        yield sessions


@contextmanager
def opened_agent(
    agent: Agent[Any, Any], store: str | None, model: str | None, *, create: bool = False
) -> Iterator[Agent[Any, Any]]:
    """The agent, with the store and the model that the command line gives it."""
    with agent.override(store=store, model=model), _opened(agent, create):
        yield agent


def opened_agent_or_store(
    target: str | None, store: str | None
) -> AbstractContextManager[Sessions]:
    """The agent that `--agent` names, or with none the store alone."""
    return opened_agent(load_agent(target), store, None) if target else opened_store(store)


@contextmanager
def opened_for_text(
    target: str | None, store: str | None, session: str, user: str
) -> Iterator[Sessions]:
    """The way for text into a session that exists: the agent, or the store if that has no guard."""
    with opened_agent_or_store(target, store) as opened:
        if opened.sync.latest_turn(session, user=user).guarded and not target:
            raise InvalidInput(
                "This session's agent has guards, which must see the text before it is stored. "
                "Name it with --agent MODULE:AGENT."
            )
        yield opened


@contextmanager
def _opened(sessions: Sessions, create: bool) -> Iterator[None]:
    store = sessions.store
    try:
        if not (create or block_on(store.is_set_up)):
            place = getattr(store, "path", None) or repr(store)
            raise InvalidInput(
                f"There is no store at {place}. Name one with --store or TURNLOG_STORE."
            )
        if not create:
            block_on(lambda: require_keys(store))
        yield
    finally:
        sessions.sync.aclose()
