"""The gates of one call: which of them still has to be asked, and the wait that asks it."""

from copy import deepcopy
from typing import Any, NamedTuple

from turnlog.runtime.context import RunContext
from turnlog.runtime.middleware import Ask
from turnlog.session.answers import Approve
from turnlog.session.gates import TOOL_CHANGED, USER, Approvals
from turnlog.session.state import Approval, Call
from turnlog.tools.tool import Tool, resolved


class Closed(NamedTuple):
    """A gate that no approval passes, and what it asks."""

    gate: str
    ask: Ask


class Gates:
    """Holds a call to its approvals."""

    def __init__(self, call: Call, tool: Tool) -> None:
        self._tool = tool
        self._approvals = Approvals(call.approvals, tool.contract if call.approvals else {})

    def shown_to(self, middleware: str) -> Approve | None:
        """The `approval` that a middleware finds on the call.

        If that is a user's, or an edit at a gate with a role, the middleware first has to ask for
        the same role again: by now it may want another.
        """
        approval = self._approvals.given_at(middleware)
        if approval and (approval.role == USER or (approval.role and approval.is_edit)):
            return None
        return _answer(approval)

    def passing(self, gate: str, ask: Ask) -> Approve | None:
        """The approval that passes a gate, if there is one."""
        return _answer(self._approvals.passing(gate, ask.role))

    def tool_approval(self) -> Approve | None:
        """The approval that was given at the tool's `approval=True` or `approval="reason"`."""
        approval = self._approvals.given_at(_place(0))
        is_plain = isinstance(self._tool.approval, bool | str)
        return _answer(approval) if is_plain and approval and approval.role is None else None

    def closed(self, gate: str, ask: Ask) -> Closed:
        """A gate that has to be asked. It says so if an approval was for an older tool."""
        if self._approvals.was_outdated(gate, ask.role):
            ask = _saying(TOOL_CHANGED, ask)
        return Closed(gate, ask)

    async def first_closed(
        self, ctx: RunContext, args: dict[str, Any], json: dict[str, Any], waived: bool
    ) -> Closed | None:
        """The first gate that keeps the body from running with these arguments.

        Args:
            waived: A middleware has given the tool's plain approval in a person's place.
        """
        tool, approvals = self._tool, self._approvals
        waived = waived and isinstance(tool.approval, bool | str)
        exempt = waived or (tool.approval is True and approvals.by_an_operator())
        for n, gate in enumerate(() if exempt else tool.gates):
            verdict = await resolved(gate.when(ctx, deepcopy(args))) if gate.when else True
            if verdict and not approvals.passing(_place(n), gate.role):
                reason = verdict if isinstance(verdict, str) else gate.reason
                closed = self.closed(
                    _place(n), Ask(reason, gate.role, gate.expires_in, gate.remind_after)
                )
                return self._objection(json) or closed
        return self._objection(json)

    def _objection(self, json: dict[str, Any]) -> Closed | None:
        if not (objection := self._approvals.objection(json)):
            return None
        approval, why = objection
        wait = approval.wait.pending[0]
        seconds = wait.expires_at and wait.expires_at - wait.created_at
        return Closed(approval.wait.gate or "", _saying(why, Ask(wait.reason, wait.role, seconds)))


def _place(n: int) -> str:
    return f"tool#{n + 1}"


def _answer(approval: Approval | None) -> Approve | None:
    return deepcopy(approval.answer) if approval else None


def _saying(why: str, ask: Ask) -> Ask:
    reason = "" if ask.reason is None else str(ask.reason)
    return ask if why in reason else ask.replace(reason=f"{why} {reason}".strip())


class OpenGates(Gates):
    """For a call that has run already, whose output only passes the middleware."""

    def shown_to(self, middleware: str) -> Approve | None:
        return Approve("")

    def passing(self, gate: str, ask: Ask) -> Approve | None:
        return Approve("")
