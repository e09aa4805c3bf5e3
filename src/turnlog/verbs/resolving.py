"""Finding the calls whose outcome nobody knows."""

from copy import deepcopy

from turnlog.runtime.inputs import key_of, name_of
from turnlog.session.answers import Unresolved
from turnlog.session.labels import UNRESOLVED
from turnlog.stores.protocol import Key, Query
from turnlog.verbs.connected import DEFAULT_USER, Connected


class Resolving(Connected):
    """The verb that lists what `Resolve` is for."""

    async def unresolved(
        self, *, user: str | None = None, session: str | None = None, limit: int | None = None
    ) -> list[Unresolved]:
        """List the calls that ended `unknown` and have not been resolved.

        Args:
            user: Only this user's. By default all users', unless `session` is given.
            session: Only those of this session.
            limit: The most calls to give. By default all.

        Returns:
            The calls, latest session first. To resolve one, pass a `Resolve` with its `id` to
            `run`.

        Raises:
            UnknownSession: `session` does not exist.
        """
        if session is not None:
            key = key_of(DEFAULT_USER if user is None else user, session)
            return (await self._unresolved_in(key))[:limit]
        user = None if user is None else name_of("user", user)
        return await self._logs.gather(Query(user, labels=UNRESOLVED), self._unresolved_in, limit)

    async def _unresolved_in(self, key: Key) -> list[Unresolved]:
        async with self._logs.reading(key) as log:
            calls = deepcopy(list(log.state.unresolved.values()))
        return [call.replace(user=key.user, session=key.session) for call in calls]
