"""The positions that a list of middleware overrides, so that the others cost nothing."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from turnlog.runtime.middleware import Middleware, Next, longest_hold
from turnlog.tools.context import Context
from turnlog.tools.tool import Tool, Toolset

logger = logging.getLogger("turnlog")

T = TypeVar("T")
U = TypeVar("U")

Hook = Callable[..., Any]
Stack = Sequence[Middleware[Any]]

_warned: WeakSet[type] = WeakSet()


class Layer(NamedTuple):
    """One middleware's hook, where it matters whose it is.

    Attributes:
        name: The same in every process: its class, and its place among those of that class.
        inherited: It is a parent's, in a sub-agent.
    """

    hook: Hook
    name: str
    inherited: bool


class Hooks:
    """For each position, the hooks from the outermost to the innermost."""

    def __init__(self, own: Stack, inherited: Stack = ()) -> None:
        self._own, self._inherited = own, inherited
        self.input = self._hooks("on_input")
        self.output = self._layers("on_output")
        self.agent = self._hooks("on_agent")
        self.input_guards = [m.on_agent for m in self._overriding("on_agent") if m.guards_input]
        self.sees_input = bool(self.input or self.input_guards)
        self.system_prompt = self._hooks("on_system_prompt")
        self.reasoning = self._hooks("on_reasoning")
        self.model_call = self._hooks("on_model_call")
        self.acting = self._layers("on_acting")
        self.after_acting = self._hooks("after_acting")
        self.event = self._hooks("on_event")
        self.finish = self._hooks("on_finish")
        self.tool_checks = self._hooks("check_tools")
        self.session_checks = self._hooks("check_session")
        self.checked_tools: set[tuple[Tool, ...]] = set()
        holders = [*own, *self._overriding("on_output"), *self._overriding("on_model_call")]
        self.hold = longest_hold([each.hold for each in holders])
        for each in own:
            _warn_of_implied_hold(each)

    def under(self, parent: "Hooks") -> "Hooks":
        """These hooks in a sub-agent, inside those that its parents pass down."""
        above = (*parent._inherited, *parent._own)
        hooks = Hooks(self._own, [each for each in above if each not in self._own])
        checks = self._overriding("check_tools")  # a parent's has seen these tools, among others
        hooks.tool_checks = [each.check_tools for each in checks if each not in above]
        return hooks

    def handed_by(self, first: "Hooks") -> "Hooks":
        """These hooks after a hand-off, inside the first agent's. Its prompt alone stays behind."""
        hooks = Hooks([*first._own, *(each for each in self._own if each not in first._own)])
        hooks.system_prompt = self.system_prompt
        return hooks

    def include(self, middleware: object) -> bool:
        """Whether this agent, or one above it, lists the middleware."""
        return middleware in self._own or middleware in self._inherited

    @property
    def reasoning_tools(self) -> list[Callable[..., Any] | Toolset]:
        """The tools of the middleware that shape requests, which may refer the model to them."""
        return [item for each in self._overriding("on_reasoning") for item in each.tools]

    def _overriding(self, position: str) -> list[Middleware[Any]]:
        passed_down = [each for each in self._inherited if _is_passed_down(each, position)]
        default = getattr(Middleware, position)
        return [
            each
            for each in sorted((*passed_down, *self._own), key=lambda m: position in m.innermost)
            if getattr(getattr(each, position), "__func__", None) is not default
        ]

    def _hooks(self, position: str) -> list[Hook]:
        return [getattr(each, position) for each in self._overriding(position)]

    def _layers(self, position: str) -> list[Layer]:
        seen, layers = Counter[str](), []
        for each in self._overriding(position):
            seen[name := type(each).__qualname__] += 1
            inherited = all(each is not own for own in self._own)
            layers.append(Layer(getattr(each, position), f"{name}#{seen[name]}", inherited))
        return layers


def _is_passed_down(middleware: Middleware[Any], position: str) -> bool:
    """An `on_model_call` that holds replies back is a guard, and sub-agents have readers too."""
    if position == "on_model_call" and middleware.in_subagents is Middleware.in_subagents:
        return middleware.hold == "reply"
    return position in middleware.in_subagents


def _warn_of_implied_hold(middleware: Middleware[Any]) -> None:
    kind = type(middleware)
    if kind._hold_is_implied and "hold" not in vars(middleware) and kind not in _warned:
        _warned.add(kind)
        logger.warning(
            "%s has on_model_call, so replies are held back until they are whole, and it sees "
            "those of sub-agents too. If it never changes their text, set `hold = None` on the "
            "class; if it does, use on_output.",
            kind.__qualname__,
        )


def chain(hooks: Sequence[Hook], ctx: Context[Any], innermost: Next[T, U]) -> Next[T, U]:
    """`innermost`, wrapped in the hooks."""
    for hook in reversed(hooks):
        innermost = partial(_enter, hook, ctx, innermost)
    return innermost


def _enter(hook: Hook, ctx: Context[Any], next: Next[T, U], value: T) -> Any:
    return hook(ctx, value, next)
