"""Giving feedback on a reply, and reading it."""

from contextlib import aclosing

from turnlog.errors import InvalidInput
from turnlog.log.logs import known, read_ends, read_known
from turnlog.runtime.inputs import key_of, name_of
from turnlog.runtime.writer import annotate
from turnlog.session.entries import Rated, Rating
from turnlog.session.feedback import Feedback, check_opinion, feedback_in, find_reply
from turnlog.session.messages import Message
from turnlog.stores.protocol import Key
from turnlog.verbs.connected import DEFAULT_USER, Connected


class Rater(Connected):
    """The verbs of feedback."""

    async def rate(
        self,
        session: str,
        rating: Rating | None,
        *,
        comment: str | None = None,
        message_id: str | None = None,
        user: str = DEFAULT_USER,
        by: str | None = None,
    ) -> None:
        """Store an opinion of a reply, in place of this person's earlier one. No model sees it.

        It does not wait for a turn that is running, which stores it at its next step.

        Args:
            session: The session's name.
            rating: `"up"` or `"down"`. `None` with no comment withdraws the opinion.
            comment: What they say of it, in up to 10,000 characters.
            message_id: The reply's id, or its terminal call's. By default the latest reply.
            user: Whose session it is.
            by: Who gives it, where that is not the session's user.

        Raises:
            InvalidInput: The session has no such reply, or the comment is too long.
            UnknownSession: There is no such session.
        """
        check_opinion(rating, comment)
        key, by = key_of(user, session), None if by in (None, user) else name_of("by", by)
        log_id = known(key, await self.store.read(key, 0, 0)).log_id
        reply = await self._reply(key, message_id)
        entry = Rated(reply.id, rating, comment or None, by, reply.model)
        await annotate(self._logs, key, entry, log_id)

    async def feedback(self, session: str, *, user: str = DEFAULT_USER) -> list[Feedback]:
        """Read the ratings of a session's replies.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            Each person's latest opinion of each reply.

        Raises:
            UnknownSession: There is no such session.
        """
        return feedback_in(await read_known(self.store, key_of(user, session)))

    async def _reply(self, key: Key, wanted: str | None) -> Message:
        async with aclosing(read_ends(self.store, key)) as ends:
            async for entries in ends:
                if reply := find_reply(entries, wanted):
                    return reply
        named = "" if wanted is None else f" with the id {wanted!r:.80}"
        raise InvalidInput(f"The session has no reply{named} to rate.")
