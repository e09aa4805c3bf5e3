"""What a caller may see and answer. Everything that leaves the server passes through a `View`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, assert_never

from turnlog import (
    Answer,
    Approve,
    Deny,
    Event,
    InvalidInput,
    Media,
    Pending,
    Provide,
    Result,
    Source,
    Text,
    Thinking,
    ToolCall,
)
from turnlog import events as ev
from turnlog.server.access import Caller, is_names
from turnlog.server.errors import HTTPError
from turnlog.session.answers import is_shut_out
from turnlog.session.text import to_json

Tools = Collection[str] | Literal[True]
Verb = Literal["steer", "fork", "delete"]


# The reason of a wait on a client's tool. In format 1 nothing else tells it from the server's own.
CLIENT_RUNS_IT = "The user's app runs this tool."

_SAID = (ev.MessageEvent, ev.QueuedEvent)
_TOOL_LISTS = ("arguments", "results", "answer", "edit")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What end users get beyond text, tool names and their own waits. Operators get everything.

    Each of the first four is a list of tool names, or `True` for every tool.

    Attributes:
        arguments: Tools whose arguments they see.
        results: Tools whose output, errors, progress and cited passages they see.
        answer: Tools whose waits they may approve, deny or provide for, unless the wait names a
            role. They see the arguments of these too.
        edit: Tools whose arguments they may change, in an approval that is theirs to give.
        reasoning: Whether they see the model's reasoning.
        steer: Whether they may steer a running turn.
        fork: Whether they may copy their sessions.
        delete: Whether they may delete their sessions.
    """

    arguments: Tools = ()
    results: Tools = ()
    answer: Tools = ()
    edit: Tools = ()
    reasoning: bool = False
    steer: bool = False
    fork: bool = False
    delete: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name not in _TOOL_LISTS and not isinstance(value, bool):
                raise InvalidInput(f"A policy's {name} must be True or False, not {value!r}.")
            if name in _TOOL_LISTS and not (value is True or is_names(value)):
                raise InvalidInput(
                    f"A policy's {name} must be a list of tool names or True, not {value!r}."
                )

    @property
    def tool_names(self) -> set[str]:
        """Every tool that it names."""
        lists = (getattr(self, name) for name in _TOOL_LISTS)
        return {name for tools in lists if tools is not True for name in tools}


_EVERYTHING = Policy(
    arguments=True, results=True, answer=True, edit=True,
    reasoning=True, steer=True, fork=True, delete=True,
)  # fmt: skip


def _among(name: str, tools: Tools) -> bool:
    return tools is True or name in tools


def is_for_client(wait: Pending) -> bool:
    """Whether the wait is for the result of a tool that the user's own front end runs."""
    client = wait.reason == CLIENT_RUNS_IT if wait.client is None else wait.client
    return client and wait.kind == "external" and not wait.path


class View:
    """A policy, applied to one caller. Front ends project and encode only the events it gives.

    Only the log says that a tool was the client's own. What a request declares uncovers nothing.
    """

    def __init__(self, policy: Policy, caller: Caller, holder: str | None = None) -> None:
        self.caller, self._holder = caller, holder
        self._policy = _EVERYTHING if caller.operator else policy

    def during(self, operator: str | None) -> "View":
        """The view of a session that this operator has taken over, or that nobody has."""
        return View(self._policy, self.caller, operator)

    def may(self, verb: Verb) -> bool:
        """Whether the caller may do this to a session that they reach."""
        return bool(getattr(self._policy, verb))

    def may_answer(self, wait: Pending) -> bool:
        """Whether the caller may answer this wait, which names its user."""
        if wait.role is not None:
            return self.caller.holds(wait.role, wait.user)
        return is_for_client(wait) or _among(wait.name, self._policy.answer)

    def is_answerable(self, wait: Pending) -> bool:
        """Whether the caller may answer this wait, and no takeover stands in the way."""
        return self.may_answer(wait) and not is_shut_out(self.caller.user, wait, self._holder)

    def may_edit(self, wait: Pending) -> bool:
        """Whether the caller may approve this wait with other arguments."""
        is_theirs = wait.kind == "approval" and self.may_answer(wait)
        return is_theirs and _among(wait.name, self._policy.edit)

    def authorize(self, wait: Pending, answer: Answer) -> None:
        """Raise an `HTTPError` unless this answer to this wait is the caller's to give."""
        if not self.may_answer(wait):
            raise not_theirs(wait)
        if not isinstance(answer, Approve):
            return
        if answer.always and not self.caller.operator:
            raise HTTPError(403, "forbidden", "Only an operator may approve with `always`.")
        is_edit = answer.args is not None and to_json(answer.args) != to_json(wait.args)
        if is_edit and not self.may_edit(wait):
            message = f"You may approve or deny {wait.name}, but not change its arguments."
            raise HTTPError(403, "forbidden", message)

    def wait(self, wait: Pending) -> Pending:
        """A wait. Hidden arguments are `{}`. Whoever may answer it sees them."""
        is_shown = self._sees_arguments(wait.name, wait.client) or self.may_answer(wait)
        return wait if is_shown else wait.replace(args={})

    def result(self, result: Result[Any]) -> Result[Any]:
        """How a run ended. A provider's own words about a failure are for operators."""
        if self.caller.operator:
            return result
        return result.replace(
            pending=[self.wait(wait) for wait in result.pending],
            stop_reason=None if result.reason == "failed" else result.stop_reason,
            value=result.value if result.tool and self._sees_results(result.tool) else None,
            sources=self._sources(result.sources),
        )

    def events(self, events: Iterable[ev.Durable]) -> list[ev.Durable]:
        """The events of a log that the caller sees."""
        return [shown for event in events if (shown := self.durable(event))]

    def event(self, event: Event) -> Event | None:
        """An event. Hidden `args` are `None`, and a hidden result is marked `withheld`."""
        match event:
            case ev.TextDelta() | ev.Retracted():
                return event
            case ev.ThinkingDelta():
                return event if self._policy.reasoning else None
            case ev.ArgsDelta():
                return event if self._sees_arguments(event.name, event.client) else None
            case ev.ToolProgress():
                return event if self._sees_results(event.name) else event.replace(message=None)
            case ev.SubagentEvent():
                is_open = self._sees_arguments(event.name) and self._sees_results(event.name)
                inner = self.event(event.event) if is_open else None
                return inner and event.replace(event=inner)
        return self.durable(event)

    def durable(self, event: ev.Durable) -> ev.Durable | None:
        """`event`, for one that is in the log."""
        if isinstance(event, _SAID):
            message = event.message
            if message.role == "system" and not self.caller.operator:
                return None
            content = tuple(filter(None, map(self._block, message.content)))
            sources = self._sources(message.sources)
            return event.replace(message=message.replace(content=content, sources=sources))
        if self.caller.operator:
            return event
        match event:
            case ev.ToolCallEvent():
                is_shown = self._sees_arguments(event.name, event.client)
                return event if is_shown else event.replace(args=None)
            case ev.ToolResultEvent():
                if not self._sees_arguments(event.name, event.client):
                    event = event.replace(edited_args=None)
                is_shown = self._sees_results(event.name, event.client)
                return event if is_shown else event.replace(**_WITHHELD)
            case ev.TurnStarted() | ev.TurnResumed() | ev.DeferredEvent() | ev.HandoffEvent():
                return event
            case ev.TurnFinished():
                return event.replace(result=self.result(event.result))
            case ev.Suspended() | ev.BackgroundWait():
                return event.replace(pending=[self.wait(wait) for wait in event.pending])
            case ev.AnswerEvent():
                return event.replace(answer=_bare(event.answer))
            case ev.TakeoverEvent() | ev.HandbackEvent() | ev.RewindEvent() | ev.RedactionEvent():
                return event
            case ev.WithdrawnEvent():
                return event
            case ev.RatingEvent():  # an operator's opinion is not for the user
                return event if event.by is None else None
            case ev.ReminderEvent():
                return event if self.may_answer(event.wait) else None
            case ev.ResolvedEvent():
                output = event.output if self._sees_results(event.name) else None
                return event.replace(by=None, output=output)
            case ev.ScheduledEvent() | ev.UnscheduledEvent():  # the application's own words
                return None
            case ev.CompactionEvent():  # a summary quotes arguments and results
                return None
            case _:
                assert_never(event)

    def _block(self, block: object) -> Text | Thinking | Media | ToolCall | None:
        """A block without its provider's opaque data. Hidden arguments are `""`."""
        match block:
            case Text():
                return Text(block.text)
            case Thinking() if self._policy.reasoning:
                return Thinking(block.text)
            case Media():
                return block
            case ToolCall(id=id, name=name, client=client):
                arguments = block.arguments if self._sees_arguments(name, client) else ""
                return ToolCall(id, name, arguments, client=client)
        return None

    def _sources(self, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        """A passage is part of its tool's result. Of a provider's, only a web page is public."""
        if not sources or self._policy.results is True:
            return sources
        return tuple(
            source if source.tool or _is_web(source) else Source(title=source.title)
            for source in sources
            if (self._sees_results(source.tool) if source.tool else source.title or _is_web(source))
        )

    def _sees_arguments(self, tool: str, client: bool | None = False) -> bool:
        return client or _among(tool, self._policy.arguments) or _among(tool, self._policy.answer)

    def _sees_results(self, tool: str, client: bool = False) -> bool:
        return client or _among(tool, self._policy.results)


def _is_web(source: Source) -> bool:
    return (source.url or "").startswith(("https://", "http://"))


def not_theirs(wait: Pending) -> HTTPError:
    """The error for an answer to a wait that is someone else's."""
    holders = {None: "an operator", "user": "the session's own user"}
    who = holders.get(wait.role, f"an operator with the role {wait.role!r}")
    return HTTPError(403, "forbidden", f"Only {who} may answer {wait.name} ({wait.id}).")


_WITHHELD: dict[str, Any] = {"output": None, "reason": None, "media": (), "withheld": True}


def _bare(answer: Answer) -> Answer:
    match answer:
        case Approve():
            return Approve(answer.id)
        case Deny():
            return Deny(answer.id)
    return Provide(answer.id, None, isinstance(answer, Provide) and answer.error)
