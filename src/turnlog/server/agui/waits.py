"""Waiting calls as AG-UI knows them: interrupts, a client's own tools, and statuses."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from turnlog import Answer, Approve, Deny, InvalidAnswer, Pending, Provide
from turnlog.server.agui.request import Resume
from turnlog.server.policy import View, is_for_client
from turnlog.server.wire import Json, frame, present

STATUS = "turnlog.wait"

# In format 1 an approved call may wait again under the same id, for its result. A repeated
# approval must not pass for that.
_EXTERNAL = ":external"

_DEFAULT_MESSAGE = {
    "approval": "{} needs approval.",
    "external": "{} is waiting for a result.",
    "input": "{} has a question.",
}
_VERDICT = {
    "approved": {"type": "boolean"},
    "reason": {"type": "string", "description": "Why it is denied."},
}
_EDIT = {"editedArgs": {"type": "object", "description": "Replaces all of the arguments."}}


class _Verdict(msgspec.Struct, rename="camel"):
    approved: bool
    edited_args: dict[str, Any] | None = None
    reason: str | None = None


class Waits:
    """A turn's live waits, sorted by what one caller's client does about them.

    Args:
        declared: The names of all the tools that the client declares.

    Attributes:
        interrupts: The server's waits that this caller may answer.
        frontend: Those that a client's tool answers.
        statuses: Those that only someone else may answer, and those in the background: an
            interrupt would keep the client from going on with the chat.
        optional: Those of the statuses that this caller may answer, in any later run.
    """

    def __init__(
        self, pending: Iterable[Pending], view: View, declared: Collection[str], now: float
    ) -> None:
        self.view = view
        self.interrupts: list[Pending] = []
        self.frontend: list[Pending] = []
        self.statuses: list[Pending] = []
        self.optional: list[Pending] = []
        for wait in pending:
            if wait.expired(now):
                continue
            external = wait.kind == "external" and not wait.path
            mine = view.may_answer(wait)
            if wait.background:
                self.statuses.append(wait)
                self.optional += [wait] if mine else []
            elif is_for_client(wait) or (external and mine and wait.name in declared):
                self.frontend.append(wait)
            else:
                (self.interrupts if view.is_answerable(wait) else self.statuses).append(wait)

    @property
    def held(self) -> set[str]:
        """The ids of the interrupts that a takeover has made into statuses."""
        theirs = (wait for wait in self.statuses if self.view.may_answer(wait))
        return {interrupt_id(wait) for wait in theirs if not wait.background}

    def outcome(self, owners: Mapping[str, str]) -> Json:
        """How the run ends. `owners` names the sub-agent of each wait that has one."""
        if self.interrupts:
            interrupts = [self._interrupt(wait, owners.get(wait.id)) for wait in self.interrupts]
            return {"type": "interrupt", "interrupts": interrupts}
        calls = [wait.call_id for wait in self.frontend]
        return present(type="success", pendingToolCallIds=calls or None)

    def status_frames(self) -> bytes:
        """An activity for each wait that is no interrupt."""
        return b"".join(
            frame(
                "ACTIVITY_SNAPSHOT",
                messageId=f"{wait.call_id}:status",
                activityType=STATUS,
                content=present(
                    toolCallId=wait.call_id,
                    toolName=wait.name,
                    message=_message(wait),
                    role=wait.role,
                    background=wait.background or None,
                    interrupt=self._interrupt(wait, None) if wait in self.optional else None,
                ),
            )
            for wait in self.statuses
        )

    def _interrupt(self, wait: Pending, owner: str | None) -> Json:
        deadline = wait.expires_at and datetime.fromtimestamp(wait.expires_at, UTC)
        args = self.view.wait(wait).args
        fields = _VERDICT | _EDIT if self.view.may_edit(wait) else _VERDICT
        schema = {"type": "object", "properties": fields, "required": ["approved"]}
        return present(
            id=interrupt_id(wait),
            reason="input_required" if wait.kind == "input" else "tool_call",
            message=_message(wait),
            toolCallId=wait.call_id,
            responseSchema=schema if wait.kind == "approval" else wait.schema,
            expiresAt=deadline,
            subagentRunId=owner,
            metadata=present(kind=wait.kind, toolName=wait.name, toolInput=args, role=wait.role),
        )


def interrupt_id(wait: Pending) -> str:
    """What a resume calls this wait."""
    return wait.id if wait.kind == "approval" else wait.id + _EXTERNAL


def wait_id_of(interrupt_id: str) -> str:
    """The id of the wait that an interrupt stands for."""
    return interrupt_id.removesuffix(_EXTERNAL)


def answer_of(resume: Resume) -> Answer:
    """A response as an answer."""
    id = wait_id_of(resume.interrupt_id)
    if resume.status == "cancelled":
        return Deny(id)
    if id != resume.interrupt_id:
        return Provide(id, resume.payload)
    try:
        verdict = msgspec.convert(resume.payload, _Verdict)
    except msgspec.ValidationError as error:
        raise InvalidAnswer(
            f'The payload for the approval {id!r:.80} must be like {{"approved": true}}: '
            f"{error!s:.200}"
        ) from None
    return Approve(id, verdict.edited_args) if verdict.approved else Deny(id, verdict.reason)


def _message(wait: Pending) -> str:
    return wait.reason or _DEFAULT_MESSAGE[wait.kind].format(wait.name)
