"""A conversation as the control plane stores it: numbered rows. A call that waits has no result."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from turnlog import ToolResult, Usage, result_text
from turnlog import events as ev
from turnlog.session.conversation import (
    CallItem,
    Item,
    MessageItem,
    Projection,
    SummaryItem,
    is_news,
)


class Row(NamedTuple):
    """An event of the control plane's, which is also a message in its list.

    Attributes:
        meta: What it has no field for: the call's id, and a result's status.
    """

    type: Literal["session_start", "message", "tool_call", "tool_result", "compaction"]
    at: float
    role: str = ""
    content: str = ""
    tool: str = ""
    args: dict[str, Any] | None = None
    seconds: float = 0
    meta: dict[str, Any] | None = None


def rows_of(item: Item) -> Iterator[Row]:
    """The rows for an item in its latest state."""
    match item:
        case MessageItem(message=message) if message.text or not message.calls:
            meta = {"messageId": message.id, "by": message.by, "revised": item.revised}
            yield Row("message", item.at, message.role, message.text, meta=_truthy(meta))
        case CallItem():
            meta = {"toolCallId": item.call_id}
            yield Row("tool_call", item.at, "assistant", tool=item.name, args=item.args, meta=meta)
            if item.result:
                yield _result(item, item.result)
        case SummaryItem():
            yield Row("compaction", item.at, "system", item.summary)


class Numbering:
    """Numbers a session's rows from 1, with no gaps. The same log always gives the same numbers.

    Attributes:
        seq: The `seq` of the latest event that it has had, which would not fit an int32.
    """

    def __init__(self) -> None:
        self.seq = self._count = 0
        self._projection, self._usage = Projection(), Usage()

    def apply(self, event: ev.Durable) -> list[tuple[int, Row, Usage]]:
        """An event's rows. Tokens go with the first row of their reply."""
        rows = [] if self.seq else [Row("session_start", event.at)]
        self.seq = event.seq
        for item in self._projection.apply(event):
            if not is_news(item, event):
                continue
            if isinstance(item, MessageItem) and item.usage and not item.revised:
                self._usage = item.usage
            is_repeat = isinstance(item, CallItem) and not isinstance(event, ev.ToolCallEvent)
            rows += list(rows_of(item))[is_repeat:]
        numbered = []
        for row in rows:
            self._count += 1
            numbered.append((self._count, row, self._usage))
            self._usage = Usage()
        return numbered


def _result(call: CallItem, result: ToolResult) -> Row:
    at = call.settled_at or call.at
    meta = {"toolCallId": call.call_id, "status": result.status, "partial": result.partial}
    seconds = at - call.started_at if call.started_at else 0
    return Row(
        "tool_result", at, "tool", result_text(result), call.name, None, seconds, _truthy(meta)
    )


def _truthy(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
