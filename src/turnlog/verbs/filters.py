"""The keywords that choose sessions, for a list or a search."""

from collections.abc import Mapping
from typing import TypedDict, get_args

from turnlog.errors import InvalidInput
from turnlog.runtime.inputs import Time, labels_of, name_of, time_of
from turnlog.session.result import Reason
from turnlog.stores.protocol import Query, SessionInfo, SessionStatus


class Filters(TypedDict, total=False):
    """The keywords of `sessions` and `search`.

    Attributes:
        user: Only this user's sessions. By default everyone's.
        labels: Only those that have all of these labels.
        without: Only those that lack the label of this name.
        status: Only those that are `"running"`, `"waiting"` or `"idle"`.
        reason: Only those whose latest turn ended for this reason, such as `"failed"`.
        since: Only those last written at this time or later: Unix seconds, a datetime or a date.
        until: Only those last written before this time.
        after: The last session of the page before.
        limit: The most sessions on a page. By default 100.
    """

    user: str | None
    labels: Mapping[str, str | int] | None
    without: str | None
    status: SessionStatus | None
    reason: Reason | None
    since: Time | None
    until: Time | None
    after: SessionInfo | None
    limit: int


def query_of(filters: Filters) -> Query:
    """The filters, checked, as a store takes them."""
    if strange := filters.keys() - Filters.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {strange.pop()!r}.")
    for name, choices in ("status", get_args(SessionStatus)), ("reason", get_args(Reason)):
        if (value := filters.get(name)) not in (None, *choices):
            raise InvalidInput(f"{name} must be one of {', '.join(choices)}; not {value!r:.80}.")
    user, limit = filters.get("user"), filters.get("limit", 100)
    if limit < 1:
        raise InvalidInput(f"limit must be above 0, not {limit!r}.")
    return Query(
        user=None if user is None else name_of("user", user),
        status=filters.get("status"),
        updated_before=time_of("until", filters.get("until")),
        after=filters.get("after"),
        limit=limit,
        labels=labels_of(filters.get("labels")),
        since=time_of("since", filters.get("since")),
        reason=filters.get("reason"),
        without=filters.get("without"),
    )
