"""The runtime's own words to a model. They are made for a prompt and never stored."""

from collections.abc import Iterable

from turnlog.session.answers import Unresolved
from turnlog.session.messages import Message, Text, ToolCall, ToolResult
from turnlog.session.text import to_json

_STATUS = {
    "denied": "This call was denied and did not run.",
    "skipped": "This call was skipped and did not run.",
    "cancelled": "This call was cancelled and did not run.",
    "expired": "This call expired: no answer came before its deadline.",
    "deferred": (
        "This call goes on in the background, and may be waiting for an approval. It has no result "
        "yet: do not claim one, and do not repeat it. You will be told when it has ended."
    ),
    "unknown": (
        "The outcome of this call is unknown: it started and was cut off. It may have happened, "
        "or may still happen. Do not repeat it or claim a result; check first, or tell the user."
    ),
}
_PARTIAL = "This call began, then waited, and was left unfinished ({}). What it had done stands."
_HANDED_OUT = (
    "This call was handed out to be run elsewhere, and ended as {} with no result. It may have run "
    "there. Unless a reason tells, do not claim that it did or that it did not."
)
_BEGUN_HERE = " What it had done before it was handed out stands."
_NOT_HERE = "This call does not go on here. Do not claim that it ran, or that it did not."

LEFT_BEHIND = (  # the reason of a call that was open when its session was forked
    "this conversation is a copy, and the call stays with the original, where it may have run or "
    "may yet run"
)

CONTINUE = Message.user("[Continue.]")
REMINDER = Message.user("[The user cannot see plain text. Finish by calling the tool for that.]")
SILENT = Message.user("[Your reply was empty, so the user saw nothing. Answer them.]")
REFUSED = Message.user("[A message here was left out, because the provider refused it.]")


def result_text(result: ToolResult) -> str:
    """Put a call's result into words, as a `Model` of your own must.

    Args:
        result: The result, with any status.

    Returns:
        The text that a model reads.
    """
    if result.status in _STATUS:
        text = _fate(result) + (f" Reason: {result.reason}" if result.reason else "")
    elif result.withheld:
        text = f"This call ran and ended with the status {result.status}. Its output is withheld."
    else:
        output = result.output
        if not isinstance(output, str):
            output = "" if output is None and result.media else to_json(output).decode()
        text = f"Error: {output}" if result.status == "error" else output
        text += f"\n[{result.reason}]" if result.reason else ""
    if result.edited_args is not None:
        return f"[The approver set the arguments to {to_json(result.edited_args).decode()}]\n{text}"
    return text


def _fate(result: ToolResult) -> str:
    """What is known of a call that has no output."""
    if is_left_behind(result):
        return _NOT_HERE
    if result.may_have_run:
        return _HANDED_OUT.format(result.status) + (_BEGUN_HERE if result.partial else "")
    return _PARTIAL.format(result.status) if result.partial else _STATUS[result.status]


def is_left_behind(result: ToolResult) -> bool:
    """Whether a call is cancelled only in a fork, which cannot know what became of it."""
    return result.status == "cancelled" and stays_with_original(result.reason)


def stays_with_original(reason: str | None) -> bool:
    """Whether this is the reason of a call that was open when its session was forked."""
    return LEFT_BEHIND in (reason or "")


def interrupted(message: Message) -> Message:
    """A reply that was cut short, so that the model knows how much the user has seen."""
    note = Text("\n[Interrupted here. The user saw no more of this reply.]")
    return message.replace(content=(*message.content, note))


def background_note(call: ToolCall, result: ToolResult) -> Message:
    """Brings the real result of a background call, whose place in the prompt has a notice."""
    fate = "was still open" if is_left_behind(result) else "has ended"
    heading = f"[The background call {call_text(call.name, call.arguments)} {fate}]"
    return Message.user(f"{heading}\n{result_text(result)}", *result.media, id=f"{call.id}_result")


def resolution_note(call: Unresolved, result: ToolResult | None) -> Message:
    """Says what became of a call that was unknown. With no result, it did not happen."""
    name = call_text(call.name, to_json(call.args).decode())
    found = "It did not happen." if result is None else f"It ran. {result_text(result)}"
    return Message.user(f"[The outcome of {name} is now known]\n{found}", id=f"{call.id}_resolved")


def call_text(name: str, arguments: str) -> str:
    """A call in a line of the runtime's own."""
    return f"{name}({arguments[:500]})"


def summary_note(summary: str, background: Iterable[ToolCall] = ()) -> Message:
    """Stands for the messages that a compaction replaced, with the notices that were among them."""
    notices = (
        f"[In the background, with no result yet: {call_text(c.name, c.arguments)}]\n"
        for c in background
    )
    return Message.user(f"[Summary of the conversation so far]\n{''.join(notices)}{summary}")


def system_note(message: Message) -> Message:
    """A system message in mid-conversation, which several providers refuse under that role."""
    return Message.user(f"[System message]\n{message.text}", id=message.id)


def rewind_note(calls: Iterable[str]) -> Message:
    """Tells the model of effects that a rewind took out of sight, but could not undo."""
    return Message.user(
        "[The conversation was rewound to here. These calls had already been made, and their "
        "effects stand:]\n" + "\n".join(calls)
    )
