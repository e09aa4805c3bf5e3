"""Finds the messages in a file: a bare list, one on each line, or inside a saved state."""

from collections.abc import Iterable, Iterator

from turnlog.errors import InvalidInput
from turnlog.importing.builder import HistoryBuilder
from turnlog.importing.files import Node
from turnlog.importing.messages import REMINDER_NOTE, read_content, read_message, read_summary
from turnlog.session.messages import Opaque

# AgentScope's state; a chat or Messages request; a Responses request; AgentScope 1's memory.
_LISTS = ("context", "messages", "input", "content")
_PROMPTS = ("system", "instructions", "_sys_prompt")
_SUMMARIES = ("summary", "_compressed_summary")
_NO_USER = "__anon__"
_MAX_DEPTH = 3

Path = list[Node]


def read_history(documents: Iterable[Node], history: HistoryBuilder) -> None:
    """Read the one conversation that these JSON values make up."""
    whole = False
    for number, document in enumerate(documents):
        if _is_message(document) and not whole:
            read_message(document, history)
        elif whole:
            raise document.error("a second conversation begins. Import each from a file of its own")
        elif number:
            raise document.error("expected a message with a role, as on the lines before")
        elif isinstance(document.value, list):
            whole = True
            _read_list(document, None, history)
        else:
            whole = True
            _read_state(_only_state(document), history)
    if all(type(block) is Opaque for draft in history.drafts for block in draft.blocks):
        raise InvalidInput("The file holds no messages.")


def _is_message(node: Node) -> bool:
    return node.has("role") or (node.has("type") and not any(map(node.has, _LISTS[:2])))


def _only_state(document: Node) -> Path:
    paths = list(_states([document]))
    if len(paths) > 1:
        places = ", ".join(path[-1].place for path in paths)
        raise document.error(f"it holds several conversations ({places}). Save each on its own")
    if not paths:
        raise document.error(
            "found no messages. Expected a list of messages that each have a role, an object "
            "with such a list under 'context', 'messages' or 'input', or a turnlog export"
        )
    return paths[0]


def _states(path: Path) -> Iterator[Path]:
    """The way to each object that holds a list of messages."""
    node = path[-1]
    if any(map(node.has, _LISTS)):
        yield path
    elif isinstance(node.value, dict) and len(path) < _MAX_DEPTH:
        for name in node.value:
            if any(_states([*path, Node(node.value[name], "")])):
                yield from _states([*path, node.child(name)])


def _read_state(path: Path, history: HistoryBuilder) -> None:
    for node in path:
        history.session = _name(node, "session_id") or history.session
        history.user = _name(node, "user_id") or history.user
        read_content(node.child(*_PROMPTS), "system", history)
        history.end_message()
    if history.user == _NO_USER:
        history.user = None
    state = path[-1]
    _read_list(state.child(*_LISTS), state.child(*_SUMMARIES), history)
    for node in path:
        history.notes.unread(node)


def _name(node: Node, field: str) -> str | None:
    name = node.child(field)
    return str(name.value) if type(name.value) is int else node.get(str, field)


def _read_list(messages: Node, summary: Node | None, history: HistoryBuilder) -> None:
    """AgentScope 1 pairs each message with its marks, and keeps those that its summary replaced."""
    items, replaced = [], 0
    for item in messages.items():
        match item.value:
            case [dict(), list(marks)] if "hint" in marks:
                history.notes.add(item.place, REMINDER_NOTE)
            case [dict(), list(marks)]:
                items.append(next(item.items()))
                replaced = len(items) if "compressed" in marks else replaced
            case _:
                items.append(item)
    for item in items[:replaced]:
        read_message(item, history)
    if summary and summary.value:
        read_summary(summary, "summary" if replaced else "user", history)
    for item in items[replaced:]:
        read_message(item, history)
