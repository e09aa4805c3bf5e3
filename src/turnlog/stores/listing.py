"""The list of sessions as a SQL table: its rows, and the query for one page of it."""

import msgspec

from turnlog.stores.naming import session_id, user_id
from turnlog.stores.protocol import Query, SessionInfo

Row = tuple[str, str, float, float | None, bytes]

encode_info = msgspec.json.Encoder().encode
decode_info = msgspec.json.Decoder(SessionInfo).decode


def row(info: SessionInfo) -> Row:
    """The columns user_id, status, updated_at, due and info."""
    return user_id(info.user), info.status, info.updated_at, info.due, encode_info(info)


def select(query: Query, marker: str) -> tuple[str, list[object]]:
    """The statement and its parameters, which are numbered after `marker`: `?1` or `$1`."""
    values: list[object] = []

    def bind(value: object) -> str:
        values.append(value)
        return f"{marker}{len(values)}"

    tests = ["TRUE"]
    if query.user is not None:
        tests.append(f"user_id = {bind(user_id(query.user))}")
    if query.status is not None:
        tests.append(f"status = {bind(query.status)}")
    if query.status in ("running", "waiting"):
        tests.append("status <> 'idle'")  # The condition of the partial index.
    if query.due is not None:
        tests.append(f"due <= {bind(query.due)}")
    if query.updated_before is not None:
        tests.append(f"updated_at < {bind(query.updated_before)}")
    if last := query.after:
        tests.append(f"(updated_at, id) < ({bind(last.updated_at)}, {bind(session_id(last))})")
    # Few sessions are due, so it is cheaper to sort them than to walk an index of all by time.
    time = "updated_at" if query.due is None else "updated_at + 0"
    return (
        f"SELECT info FROM turnlog_sessions WHERE {' AND '.join(tests)} "
        f"ORDER BY {time} DESC, id DESC LIMIT {bind(query.limit)}",
        values,
    )
