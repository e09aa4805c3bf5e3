"""Appends and reads, as `turnlog_serve` takes them. Those made together are one statement."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict

from turnlog.stores import listing
from turnlog.stores.keys import label_ids
from turnlog.stores.pages import PAGE_BYTES
from turnlog.stores.postgres.connection import LOST, REFUSED, Link
from turnlog.stores.protocol import Batch

_SERVE = "SELECT * FROM turnlog_serve($1, $2, $3)"
_SERVE_MANY = "SELECT * FROM turnlog_serve_many($1, $2, $3, $4)"
_SERVE_SETS = "SELECT * FROM turnlog_serve_sets($1, $2, $3, $4, $5)"

SMALLEST_SET = 4
_LEFT_OUT = Exception("This request has to be made alone.")

Rows = list[Any]  # of the type `turnlog_reply`


class Append(Struct):
    """`Store.append`, or with `replaced`, `Store.overwrite`."""

    session: str
    part: str
    batch: Batch
    replaced: Mapping[int, bytes] | None = None


class Read(Struct):
    """`Store.read`, or with an `owner`, `Store.acquire`."""

    session: str
    part: str
    after: int
    most: int
    owner: str | None = None
    seconds: float | None = None


Request = Append | Read


async def send(link: Link, request: Request) -> Rows:
    """Make one request."""
    return (await serve(link, [request], as_set=_checks_mail(request)))[0]


async def send_many(link: Link, requests: list[Request]) -> Sequence[Rows | Exception]:
    """Make several. If the server refuses the statement, its error is each request's reply."""
    try:
        if _are_a_set(requests):
            return await serve(link, requests, as_set=True)
        rows = iter(await serve(link, [*filterfalse(_checks_mail, requests)], as_set=False))
        return [_LEFT_OUT if _checks_mail(each) else next(rows) for each in requests]
    except LOST:
        raise
    except REFUSED as error:  # all were rolled back, and one's fault must not fail the others
        return [error] * len(requests)


async def serve(link: Link, requests: Sequence[Request], *, as_set: bool) -> list[Rows]:
    """The rows that answer each request. Only a set can check the inbox."""
    data = bytearray()
    fields = [
        _fields(place, each, data) if isinstance(each, Append) else {"place": place, **asdict(each)}
        for place, each in sorted(enumerate(requests), key=lambda each: each[1].session)
    ]
    written = [f["session"] for f in fields if "log_id" in f or f["owner"] is not None]
    if as_set:
        appends = [each for each in fields if "log_id" in each]
        reads = [each for each in fields if "log_id" not in each]
        rows = await link.call(_SERVE_SETS, written, _json(appends), _json(reads), data, PAGE_BYTES)
    elif len(written) > 1:
        rows = await link.call(_SERVE_MANY, written, _json(fields), data, PAGE_BYTES)
    else:
        rows = await link.call(_SERVE, _json(fields), data, PAGE_BYTES)
    replies: list[Rows] = [[] for _ in requests]
    for row in rows:
        replies[row[0]].append(row)
    return replies


def _are_a_set(requests: Sequence[Request]) -> bool:
    """Whether to give these to `turnlog_serve_sets`. For only a few, it is the dearer way."""
    appends = (each for each in requests if isinstance(each, Append))
    return (
        (len(requests) >= SMALLEST_SET or any(map(_checks_mail, requests)))
        and len(requests) == len({each.session for each in requests})
        and not any(each.replaced or (each.part and each.batch.release) for each in appends)
    )


def _checks_mail(request: Request) -> bool:
    return isinstance(request, Append) and request.batch.mail is not None


def _json(requests: list[dict[str, object]]) -> str | None:
    return json.encode(requests).decode() if requests else None


def _fields(place: int, append: Append, data: bytearray) -> dict[str, object]:
    """An append as a `turnlog_request`. Its bytes are added to `data`."""
    batch = append.batch
    fields: dict[str, object] = {
        "place": place, "session": append.session, "part": append.part, "log_id": batch.log_id,
        "after": batch.expected, "owner": batch.owner, "release": batch.release,
        "most": batch.mail, "entries": _add(data, batch.entries),
    }  # fmt: skip
    if batch.info:
        user_id, status, updated_at, due, info = listing.row(batch.info)
        fields.update(user_id=user_id, status=status, updated_at=updated_at, due=due)
        fields["info"] = _add(data, [info])
        if batch.info.labels:
            fields["labels"] = label_ids(batch.info.labels)
    if append.replaced:
        fields.update(
            replaced=[*append.replaced], replacements=_add(data, append.replaced.values())
        )
    return fields


def _add(data: bytearray, pieces: Iterable[bytes]) -> list[int]:
    """Add pieces to the statement's bytes. Returns where each begins, and where the last ends."""
    bounds = [len(data)]
    for piece in pieces:
        data += piece
        bounds.append(len(data))
    return bounds
