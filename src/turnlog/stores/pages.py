"""How much of a log one reading gives."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from turnlog.errors import StoreError
from turnlog.stores.protocol import Key, Page, Store

PAGE_BYTES = 4 * 2**20  # a page ends with the entry that reaches this size


class Lines(Sequence[bytes]):
    """A page's entries as the lines of one piece, which the feed decodes in one call."""

    __slots__ = ("_sizes", "joined")

    def __init__(self, joined: bytes, sizes: Sequence[int]) -> None:
        self.joined, self._sizes = joined, sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[bytes]:
        start = 0
        for size in self._sizes:  # an encrypted entry may have newlines of its own
            yield self.joined[start : start + size]
            start += size + 1

    def __getitem__(self, index: Any) -> Any:
        return [*self][index]


def page_of(rows: Iterable[tuple[int, bytes]], after: int, last: int) -> list[bytes]:
    """A page from the numbered entries above `after`, up to `last`. It takes no more than it needs.

    An entry that has gone missing reads as empty, so that the others keep their places.
    """
    entries: list[bytes] = []
    size = 0
    for number, body in rows:
        entries += [b""] * (number - after - len(entries) - 1)
        entries.append(body)
        size += len(body)
        if size >= PAGE_BYTES:
            return entries
    return entries + [b""] * (last - after - len(entries))


async def read_range(store: Store, key: Key, after: int, limit: int) -> Page:
    """`Store.read`, in as many pages as it takes to give all that the log has of these entries."""
    page = await store.read(key, after, limit)
    while len(page.entries) < min(limit, page.version - after):
        more = await store.read(key, after + len(page.entries), limit - len(page.entries))
        if more.log_id != page.log_id or more.version < page.version or not more.entries:
            raise StoreError(f"The log of session {key.session!r} changed while it was read.")
        page = more.replace(entries=[*page.entries, *more.entries])
    return page
