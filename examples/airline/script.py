"""What stands in for a model when there is no key: a few rules, applied to the request alone."""

import re
from datetime import date, timedelta

from turnlog import Model, Request, ToolCall, ToolResult
from turnlog.models import Deltas, Reply
from turnlog.testing import ScriptedModel, call

from .tools import dollars

HELP = (
    "I am a script, and know four things. Try “Show my bookings”, “Change TL100 to another "
    "day”, “Add a bag to TL100” or “Refund TL200”. Set TURNLOG_MODEL to talk to a real model."
)
# Words of the customer's, the tool that they ask for, and who has that tool.
WISHES = [
    ("refund|cancel", "refund", "billing"),
    ("bag", "add_bag", "billing"),
    ("change|move", "change_flight", "flights"),
    ("booking|flight", "list_bookings", "triage"),
]


class Script(Model):
    """It keeps nothing between requests, so any process can go on with a conversation."""

    id = "scripted:airline"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        return await ScriptedModel(next_line).generate(request, deltas)


def next_line(request: Request) -> str | ToolCall:
    last = request.messages[-1]
    if last.results and not last.results[0].name.startswith("transfer_to_"):
        return report(last.results[0])
    said = next(message.text for message in reversed(request.messages) if message.role == "user")
    found = re.search(r"TL\d+", said.upper())
    code = found[0] if found else "TL100"
    if said.startswith("[The background call"):
        is_paid = "refunded_cents" in said
        return f"The refund for {code} {'is on its way' if is_paid else 'was not confirmed'}."
    if said.startswith("[System message]"):
        return f"Has the refund for {code} arrived?" if "refund" in said else "There is news."
    for words, name, specialist in WISHES:
        if re.search(words, said, re.IGNORECASE):
            if name not in [each.name for each in request.tools]:
                return call(f"transfer_to_{specialist}")
            if name == "change_flight":
                day = re.search(r"\d{4}-\d\d-\d\d", said)
                return call(name, code=code, day=str(day[0] if day else three_weeks_on()))
            return call(name) if name == "list_bookings" else call(name, code=code)
    return HELP


def report(result: ToolResult) -> str:
    match result.status, result.output:
        case "deferred", _:
            return "Please confirm the refund. A supervisor then looks at it, and I will tell you."
        case "ok", list(bookings):
            live = [each for each in bookings if not each["cancelled"]]
            lines = [f"{each['code']} is {each['route']} on {each['day']}." for each in live]
            return " ".join(lines) or "You have no bookings."
        case "ok", {"booking": booking, "charged_cents": cents}:
            return (
                f"Done, for {dollars(cents)}. {booking['code']} leaves on {booking['day']}. "
                f"Checked bags: {booking['bags']}."
            )
        case "unknown", _:
            return "I cannot tell whether that went through. A colleague will check."
        case "error", why:
            return f"That did not work. {why}"
    return "I have changed nothing."


def three_weeks_on() -> date:
    return date.today() + timedelta(weeks=3)
