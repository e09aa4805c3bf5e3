"""The messages as a model is shown them: their size, and where a summary may cut them."""

from typing import NamedTuple

from turnlog import Media, Message
from turnlog.harness.paging import abridged
from turnlog.harness.tokens import message_tokens

QUOTE = "\n\n[The user's latest message, word for word]\n"

MAX_PARTS = 8  # messages in a row that count as one thing said


class Cut(NamedTuple):
    """A summary that could stand for the first `at` messages.

    Attributes:
        quote: Follows the summary, if the user's latest message is among them.
        freed: The tokens saved, if the new summary is as long as the old one.
        replies: How many replies it replaces.
    """

    at: int
    quote: str
    freed: int
    replies: int


class View:
    """Lasts while its session is cached, so that a step measures only what is new."""

    def __init__(self, result_tokens: int) -> None:
        self.source: list[Message] = []
        self.shown: list[Message] = []
        self._sizes = [0]  # of the first n messages
        self._result_tokens = result_tokens

    def catch_up(self, messages: list[Message]) -> None:
        """Take in what is new, or start again if earlier messages have changed."""
        if messages[: len(self.source)] != self.source:
            self.source, self.shown, self._sizes = [], [], [0]
        for message in messages[len(self.source) :]:
            self.source.append(message)
            self.shown.append(shown := abridged(message, self._result_tokens))
            self._sizes.append(self.size + message_tokens(shown))

    @property
    def size(self) -> int:
        """The estimate for all of the messages."""
        return self._sizes[-1]

    @property
    def uncounted(self) -> int:
        """The estimate for what has come since the latest reply, which no provider has counted."""
        start = len(self.shown)
        while start and self.shown[start - 1].role != "assistant":
            start -= 1
        return self.size - self._sizes[start]

    def cut(self, stored: list[Message], keep: float) -> Cut | None:
        """The earliest cut that keeps at most `keep` tokens, or else the latest; if one helps.

        The latest results, and attachments of the latest message, go only when `keep` is 0. A cut
        falls before a message that is `stored`, since other middleware may have added some.
        """
        shown, said, ids = self.shown, self._said(), {message.id for message in stored} - {""}
        places = [
            at
            for at, message in enumerate(shown)
            if message.id in ids and message.role != "tool" and at not in said[1:]
        ]
        if not keep:
            places += [len(shown)] if shown[-1].role == "tool" else []
        elif any(type(block) is Media for at in said for block in shown[at].content):
            places = [at for at in places if at <= said.start]
        if not places:
            return None
        at = next((at for at in places if self.size - self._sizes[at] <= keep), places[-1])
        summary, mark, quote = ("" if stored[0].id else stored[0].text).partition(QUOTE)
        if said:  # otherwise an earlier summary has it
            mark = QUOTE if said.start < at else ""
            quote = "\n".join(shown[n].text for n in said if n < at)
        freed = self._sizes[at] - message_tokens(Message.user(summary + mark + quote))
        replies = sum(message.role == "assistant" for message in shown[:at])
        return Cut(at, mark + quote, freed, replies) if freed > 0 else None

    def _said(self) -> range:
        """Where the user's latest messages are. The runtime's own notes have no id."""
        is_users = [message.role == "user" and bool(message.id) for message in self.shown]
        end = len(is_users)
        while end and not is_users[end - 1]:
            end -= 1
        start = end
        while start and is_users[start - 1] and end - start < MAX_PARTS:
            start -= 1
        return range(start, end)
