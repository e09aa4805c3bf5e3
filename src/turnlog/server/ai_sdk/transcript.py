"""The conversation as `useChat` holds it: all that follows a user's message is one reply."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from turnlog import Media, Message, Text
from turnlog.server.ai_sdk import parts
from turnlog.server.policy import View
from turnlog.server.wire import Json, present, time_mark
from turnlog.session.conversation import (
    CallItem,
    EndItem,
    Item,
    MessageItem,
    WaitItem,
    begins_turn,
)


def reply_after(seq: int, at: float) -> str:
    """The id of the reply that follows an event.

    A client overwrites the message that has a new reply's id. The time keeps this one apart from
    the replies of a deleted session of the same name, which a page may still show.
    """
    return f"reply:{seq}:{time_mark(at)}"


class Part(NamedTuple):
    """A part, in the step that it belongs to. Steps are numbered through the transcript."""

    key: str
    step: int
    json: Json


@dataclass
class UIMessage:
    """A message of the client's."""

    id: str
    role: str
    turn: int | None
    parts: dict[str, Part] = field(default_factory=dict)
    metadata: Json = field(default_factory=dict)

    def json(self) -> Json:
        """The message as `useChat` takes it."""
        shown: list[Json] = []
        step = None
        for part in self.parts.values():
            if part.step != step and self.role == "assistant":
                step = part.step
                shown.append({"type": "step-start"})
            shown.append(part.json)
        return present(id=self.id, role=self.role, parts=shown, metadata=self.metadata or None)


class Transcript:
    """Folds items that a caller's view has let through.

    Attributes:
        queued: The user's messages that came as items still behind the running turn.
        homes: The message that each part is in, by the part's key.
        step: The latest step.
        reply_id: The id of the reply that is being written, or that would come next.
    """

    def __init__(self, view: View, items: Iterable[Item] = ()) -> None:
        self.messages: list[UIMessage] = []
        self.queued: list[UIMessage] = []
        self.homes: dict[str, UIMessage] = {}
        self.step, self.reply_id = 0, "reply:0"
        self._view = view
        self._spoken: set[str] = set()
        self._calls: dict[str, CallItem] = {}
        self._asked: dict[str, WaitItem] = {}  # by call: the wait that its own part carries
        self._open: dict[str, WaitItem] = {}  # the turn's waits that the caller may yet be asked
        self._questions_at: int | None = None  # the `seq` of the latest step, if it holds questions
        for item in items:
            self.add(item)

    def add(self, item: Item) -> list[Part]:
        """Take in an item, new or changed. Returns the parts that it adds or changes."""
        match item:
            case MessageItem(held="turn") if item.message.role == "user":
                self.queued.append(self._whole(item.message, None))
            case MessageItem() if item.held == "turn" or item.id in self._spoken:
                pass  # a person's message takes its place once, when it is said
            case MessageItem():
                return self._put(self._said(item), item) + self._bring_along(item)
            case CallItem():
                return self._put(self._called(item), item)
            case WaitItem():
                return self._put(self._waited(item), item)
            case EndItem():
                return self._ended(item)
            case _ if begins_turn(item):
                self.reply_id = reply_after(item.seq, item.at)
        return []

    def holds(self, held: Iterable[Json]) -> bool:
        """Whether the text and reasoning in a client's parts were said, at least as a beginning."""
        logged = [home.parts[key].json.get("text", "") for key, home in self.homes.items()]
        texts = {text for part in held if isinstance(text := part.get("text"), str) and text}
        return all(any(each.startswith(text) for each in logged) for text in texts)

    def _said(self, item: MessageItem) -> Iterable[Json]:
        message = item.message
        if message.role == "user" or message.by:
            self._spoken.add(item.id)
            self.messages.append(self._whole(message, item.turn))
            self.reply_id = reply_after(item.seq, item.at)
        elif message.role == "assistant":
            if item.call_id is None and f"text:{message.id}" not in self.homes:
                self.step, self._questions_at = self.step + 1, None
            return parts.message_parts(message)
        return ()

    def _whole(self, message: Message, turn: int | None) -> UIMessage:
        """What a person said. Unlike a page's own copy, its text has a `state`."""
        media = parts.files(message.id, [b for b in message.content if type(b) is Media])
        said = [
            {"type": "text", "text": block.text, "state": "done"}
            if isinstance(block, Text)
            else next(media)
            for block in message.content
            if isinstance(block, Text | Media)
        ]
        own = {str(n): Part(str(n), 0, json) for n, json in enumerate(said)}
        return UIMessage(message.id, message.role, turn, own, present(by=message.by))

    def _called(self, item: CallItem) -> Iterator[Json]:
        if item.seq == item.settled_seq:  # the call itself came before the first of the items
            return
        self._calls[item.call_id] = item
        yield parts.call_part(item, self._asked.get(item.call_id))
        if item.result:
            yield from parts.files(item.call_id, list(item.result.media))

    def _waited(self, item: WaitItem) -> Iterator[Json]:
        wait, is_new = item.wait, f"wait:{item.id}" not in self.homes
        answerable = self._view.is_answerable(wait)
        asked = self._asked.get(wait.call_id)
        if answerable and not wait.background:
            self._open[item.id] = item
        if answerable and (self._fits_its_call(item) if is_new else asked and asked.id == item.id):
            self._asked[wait.call_id] = item
            if is_new:
                self._take_out(f"tool:{wait.call_id}")
            yield parts.call_part(self._calls[wait.call_id], item)
        elif answerable:
            # A client sends answers by itself only when all of the last step has them, and the
            # call that this wait is within has none.
            if is_new and self._questions_at != item.seq:
                self.step, self._questions_at = self.step + 1, item.seq
            yield parts.question_part(item)
        yield parts.wait_part(item, answerable)

    def _bring_along(self, said: MessageItem) -> list[Part]:
        """Move what the caller is still asked to below a person's message.

        A client adds what follows an answer to the reply that has the question.
        """
        if said.id not in self._spoken:
            return []
        self._open = {
            id: item for id, item in self._open.items() if (item.ended_seq or inf) > said.seq
        }
        keys = []
        for id, item in self._open.items():
            is_on_its_call = f"tool:{id}" not in self.homes
            keys += [f"tool:{item.wait.call_id if is_on_its_call else id}", f"wait:{id}"]
        return self._put([part.json for key in keys if (part := self._take_out(key))], said)

    def _take_out(self, key: str) -> Part | None:
        """Remove a part from an earlier reply, so that it is next put in the present one."""
        if key not in self.homes or self.homes[key].id == self.reply_id:
            return None
        return self.homes.pop(key).parts.pop(key)

    def _ended(self, item: EndItem) -> list[Part]:
        """A limit gets a part, since it may leave no reply that could carry the reason."""
        put = self._put([parts.limit_part(item)] if item.result.reason == "limit" else [], item)
        if self.messages and self.messages[-1].id == self.reply_id:
            self.messages[-1].metadata |= {"turn": item.turn, "reason": item.result.reason}
        return put

    def _fits_its_call(self, item: WaitItem) -> bool:
        """A client can be handed a call only while that is in its last step."""
        wait = item.wait
        is_plain = wait.kind != "input" and not (wait.path or wait.background)
        return is_plain and wait.call_id in self._calls and self._questions_at in (None, item.seq)

    def _put(self, changed: Iterable[Json], item: Item) -> list[Part]:
        put = []
        for json in changed:
            key = parts.key_of(json)
            assert key is not None
            is_empty = json.get("text") == ""
            if is_empty and key not in self.homes:
                continue
            home = self.homes.get(key) or self.homes.setdefault(key, self._reply(item.turn))
            part = Part(key, home.parts[key].step if key in home.parts else self.step, json)
            home.parts[key] = part
            if is_empty:
                del home.parts[key], self.homes[key]
            put.append(part)
        return put

    def _reply(self, turn: int | None) -> UIMessage:
        if not self.messages or self.messages[-1].id != self.reply_id:
            self.messages.append(UIMessage(self.reply_id, "assistant", turn))
        return self.messages[-1]
