"""Gates: who must approve a tool's calls, and when."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from turnlog.errors import InvalidInput, check_seconds
from turnlog.tools.context import Context

Verdict = bool | str | None
When = Callable[[Context[Any], dict[str, Any]], Verdict | Awaitable[Verdict]]


@dataclass(frozen=True)
class Gate:
    """One approval that a call needs. A tool's gates wait one after another, in their order.

    Args:
        role: Who is to approve. Over HTTP, `"user"` is the session's own user, and any other
            role is held by the operators whose `Caller` lists it.
        reason: What the approver is told.
        when: A function of the context and the validated arguments. The gate applies if it
            returns something true, and a text that it returns takes the place of `reason`.
        expires_in: Seconds after which the wait expires, in place of the tool's.
        remind_after: Seconds after which a `reminder` event is given, in place of the tool's.
    """

    role: str | None = None
    reason: str | None = None
    when: When | None = None
    expires_in: float | None = None
    remind_after: float | None = None

    def __post_init__(self) -> None:
        check_role(self.role)
        check_seconds("expires_in", self.expires_in)
        check_seconds("remind_after", self.remind_after)
        if not isinstance(self.reason, str | None):
            raise InvalidInput(f"A gate's reason must be text, not {self.reason!r:.80}. Use when=.")
        if self.when is not None and not callable(self.when):
            raise InvalidInput(f"when must be a function of (ctx, args), not {self.when!r:.80}.")


ApprovalOption = bool | str | When | Gate | Sequence[Gate] | None


def gates_of(approval: ApprovalOption) -> tuple[Gate, ...]:
    """The gates that a tool's `approval=` stands for."""
    if not approval:
        return ()
    if isinstance(approval, Gate):
        return (approval,)
    if approval is True:
        return (Gate(),)
    if isinstance(approval, str):
        return (Gate(reason=approval),)
    if callable(approval):
        return (Gate(when=approval),)
    if isinstance(approval, Sequence) and all(isinstance(gate, Gate) for gate in approval):
        return tuple(cast(Sequence[Gate], approval))
    raise InvalidInput(
        f"approval must be True, a reason, a function or a list of Gates, not {approval!r:.80}."
    )


def check_role(role: object) -> None:
    """Refuse a role that nobody could hold."""
    if role is not None and not (isinstance(role, str) and role.strip()):
        raise InvalidInput(f'A role must be a name, such as "supervisor", not {role!r:.80}.')
