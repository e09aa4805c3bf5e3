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
    Message,
    Pending,
    Provide,
    Result,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from turnlog import events as ev
from turnlog.server.access import Caller
from turnlog.server.errors import HTTPError

Tools = Collection[str] | Literal[True]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What end users get beyond text, tool names and their own waits. Operators get everything.

    Each of the first three is a list of tool names, or `True` for every tool.

    Attributes:
        arguments: Tools whose arguments they see.
        results: Tools whose output, errors and progress they see.
        answer: Tools whose waits they may answer. They see the arguments of these too.
        reasoning: Whether they see the model's reasoning.
        steer: Whether they may steer a turn. Such a message passes no `on_agent` guard.
    """

    arguments: Tools = ()
    results: Tools = ()
    answer: Tools = ()
    reasoning: bool = False
    steer: bool = False

    def __post_init__(self) -> None:
        for tools in (self.arguments, self.results, self.answer):
            if tools is not True and (isinstance(tools, str) or not isinstance(tools, Collection)):
                raise InvalidInput(f"A policy takes a list of tool names or True, not {tools!r}.")


_EVERYTHING = Policy(arguments=True, results=True, answer=True, reasoning=True)


def _among(name: str, tools: Tools) -> bool:
    return tools is True or name in tools


class View:
    """A policy, applied to one caller. Each method gives its argument less what is hidden.

    Args:
        declared: The names of the tools that the caller's own client runs.
    """

    def __init__(self, policy: Policy, caller: Caller, declared: Collection[str] = ()) -> None:
        self.caller, self._declared = caller, declared
        self._policy = _EVERYTHING if caller.operator else policy

    def sees_arguments(self, tool: str) -> bool:
        """Whether the caller sees this tool's arguments."""
        policy = self._policy
        return _among(tool, policy.arguments) or _among(tool, policy.answer) or self._runs(tool)

    def sees_results(self, tool: str) -> bool:
        """Whether the caller sees this tool's output."""
        return _among(tool, self._policy.results) or self._runs(tool)

    def may_answer(self, wait: Pending) -> bool:
        """Whether the caller may answer this wait."""
        theirs = wait.kind == "external" and not wait.path and self._runs(wait.name)
        return theirs or _among(wait.name, self._policy.answer)

    def check(self, answers: Iterable[Answer], pending: Iterable[Pending]) -> None:
        """Refuse an answer to any of these waits that is not the caller's to give."""
        named = {answer.id for answer in answers}
        for wait in pending:
            if wait.id in named and not self.may_answer(wait):
                raise HTTPError(
                    403, "forbidden", f"Only an operator may answer {wait.name} ({wait.id})."
                )

    def wait(self, wait: Pending) -> Pending:
        """A wait. Hidden arguments are `{}`."""
        view = self._below() if wait.path else self
        return wait if view.sees_arguments(wait.name) else wait.replace(args={})

    def result(self, result: Result[Any]) -> Result[Any]:
        """How a run ended. A provider's own words about a failure are for operators."""
        if self.caller.operator:
            return result
        return result.replace(
            pending=[self.wait(wait) for wait in result.pending],
            stop_reason=None if result.reason == "failed" else result.stop_reason,
            value=result.value if result.tool and self.sees_results(result.tool) else None,
        )

    def message(self, message: Message) -> Message | None:
        """A message, without providers' opaque data. Hidden arguments are `""`."""
        if message.role == "system" and not self.caller.operator:
            return None
        return message.replace(content=tuple(filter(None, map(self._block, message.content))))

    def events(self, events: Iterable[Event]) -> list[Event]:
        """The events that the caller sees."""
        return [shown for event in events if (shown := self.event(event))]

    def event(self, event: Event) -> Event | None:
        """An event. Hidden `args` are `None`, and a hidden result is marked `withheld`."""
        match event:
            case ev.TextDelta() | ev.Retracted():
                return event
            case ev.ThinkingDelta():
                return event if self._policy.reasoning else None
            case ev.ArgsDelta():
                return event if self.sees_arguments(event.name) else None
            case ev.ToolProgress():
                return event if self.sees_results(event.name) else event.replace(message=None)
            case ev.SubagentEvent():
                below = self._below()
                is_open = below.sees_arguments(event.name) and below.sees_results(event.name)
                inner = below.event(event.event) if is_open else None
                return inner and event.replace(event=inner)
        return self.durable(event)

    def durable(self, event: ev.Durable) -> ev.Durable | None:
        """`event`, for one that is in the log."""
        match event:
            case ev.TurnStarted() | ev.TurnResumed() | ev.RewindEvent() | ev.HandbackEvent():
                return event
            case ev.TakeoverEvent():
                return event
            case ev.MessageEvent():
                message = self.message(event.message)
                return event.replace(message=message) if message else None
            case ev.ToolCallEvent():
                return event if self.sees_arguments(event.name) else event.replace(args=None)
            case ev.ToolResultEvent():
                return event if self.sees_results(event.name) else event.replace(**_WITHHELD)
            case ev.Suspended():
                return event.replace(pending=[self.wait(wait) for wait in event.pending])
            case ev.TurnFinished():
                return event.replace(result=self.result(event.result))
            case ev.AnswerEvent():
                return event if self.caller.operator else event.replace(answer=_bare(event.answer))
            case ev.CompactionEvent():  # a summary quotes arguments and results
                return event if self.caller.operator else None
            case _:
                assert_never(event)

    def _block(self, block: object) -> Text | Thinking | Media | ToolCall | ToolResult | None:
        match block:
            case Text():
                return Text(block.text)
            case Thinking() if self._policy.reasoning:
                return Thinking(block.text)
            case Media():
                return block
            case ToolCall(id=id, name=name):
                return ToolCall(id, name, block.arguments if self.sees_arguments(name) else "")
            case ToolResult(name=name):
                shown = block if self.sees_results(name) else block.replace(**_WITHHELD)
                return shown if self.sees_arguments(name) else shown.replace(edited_args=None)
        return None

    def _runs(self, tool: str) -> bool:
        return tool in self._declared

    def _below(self) -> "View":
        """The view of a sub-agent, where a tool that shares a name with the client's is not its."""
        return View(self._policy, self.caller) if self._declared else self


_WITHHELD: dict[str, Any] = {"output": None, "reason": None, "media": (), "withheld": True}


def _bare(answer: Answer) -> Answer:
    match answer:
        case Approve():
            return Approve(answer.id)
        case Deny():
            return Deny(answer.id)
    return Provide(answer.id, None, answer.error)
