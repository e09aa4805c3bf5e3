"""Copying a session with its sub-agents' logs: within a store, or by way of JSON Lines."""

import logging
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sized

import msgspec

from turnlog.errors import IllegalEntry, InvalidInput, StoreError, TurnlogError, WrongKey
from turnlog.log import unfinished
from turnlog.log.logs import Logs, copy_id, read_all, read_stored, unknown
from turnlog.log.static import Static
from turnlog.runtime.inputs import is_call_id
from turnlog.runtime.writer import writing
from turnlog.session.background import fork_entries, left_behind
from turnlog.session.commands import Assign
from turnlog.session.entries import Entry, Started, Stopped, Stored, decode, encode
from turnlog.session.fold import fold
from turnlog.session.gates import GRANTS
from turnlog.session.labels import Labels
from turnlog.stores.protocol import Key, Store

logger = logging.getLogger("turnlog")

Parts = dict[str, list[Entry]]
Salvaged = dict[str, list[Entry | bytes]]


class Header(msgspec.Struct, omit_defaults=True):
    """The first line of an export. It counts the entries, so that a file cut short is noticed.

    Attributes:
        static: The agents' instructions and tools that the entries name.
    """

    turnlog: int
    user: str
    session: str
    entries: int
    static: tuple[Static, ...] = ()


class _Marker(msgspec.Struct):
    """The entries that follow are those of the sub-agent that ran for this call."""

    subagent: str | None = None


async def with_children(store: Store, key: Key, entries: list[Entry]) -> Parts:
    """These entries of a log, and the logs of their sub-agents at any depth, by part."""
    parts = {key.part: entries}
    for entry in entries:
        if isinstance(entry, Started) and entry.child and entry.id not in parts:
            child = key.sibling(entry.id)
            parts |= await with_children(store, child, await read_all(store, child))
    return parts


async def salvage(store: Store, key: Key) -> Salvaged:
    """A session's logs by part, with each entry that cannot be read left as it is stored."""
    parts: Salvaged = {}
    unread = [""]
    while unread:
        part = unread.pop()
        entries = parts.setdefault(part, [])
        for number, data in enumerate(await read_stored(store, key.sibling(part)), 1):
            try:
                entries.append(decode(data))
            except WrongKey:
                raise
            except StoreError as error:
                logger.warning(
                    "Entry %d of %r is exported as it is. %s", number, key.session, error
                )
                entries.append(data)
        children = (entry.id for entry in entries if isinstance(entry, Started) and entry.child)
        unread += reversed([child for child in dict.fromkeys(children) if child not in parts])
    if not parts[""]:
        raise unknown(key)
    return parts


async def create(
    logs: Logs, key: Key, parts: Parts, *, fork: bool = False, labels: Labels | None = None
) -> None:
    """Make a session from these logs, whole or not at all.

    A `fork` is left with no open turn, and with none of the authority that was given in it.
    """
    try:
        for entries in parts.values():
            fold(entries)
    except IllegalEntry as error:
        raise InvalidInput(f"The entries do not make a valid log: {error}") from error
    if fork:
        parts = {part: [each.replace(forked=True) for each in parts[part]] for part in parts}
    try:
        await _write(logs, key, parts, fork, labels or {})
    finally:
        if len(parts) > 1:
            await unfinished.tidy(logs, key.user)


async def _write(logs: Logs, key: Key, parts: Parts, fork: bool, labels: Labels) -> None:
    async with writing(logs, key) as writer:
        journal = writer.journal
        if writer.state.version:
            raise InvalidInput(f"The user {key.user!r} already has a session {key.session!r}.")
        journal.listeners.clear()  # none of this happens now
        if children := [*filter(None, parts)]:
            await unfinished.note(logs, key, children)
        for part in children:  # the session exists only once its own log does
            await logs.store.delete(key.sibling(part))
            child = await writer.child(part)
            child.journal.stage_all(parts[part])
            await child.commit()
        journal.stage_all(parts[""])
        if logs.scope and not logs.scope.admits(logs.scope.labels | writer.state.labels):
            raise InvalidInput("The session's labels put it outside this scope.")
        if fork:
            await writer.write(left_behind(writer.state))
            await writer.end_turn(Stopped("cancelled"))
            await writer.apply(Assign(None))
            await writer.write(fork_entries(writer.state))
            if GRANTS in writer.state.values:
                journal.stage(Stored(removed=(GRANTS,)))
        journal.label(labels)
        journal.log.log_id = copy_id(journal.log.log_id, writer.state.version)


def to_lines(key: Key, parts: Salvaged, static: Iterable[Static]) -> Iterator[bytes]:
    """The lines of an export, each with its line break."""
    readable = (e for entries in parts.values() for e in entries if not isinstance(e, bytes))
    version = max((entry.v for entry in readable), default=1)
    header = Header(version, key.user, key.session, _count(parts), tuple(static))
    yield msgspec.json.encode(header) + b"\n"
    for part, entries in parts.items():
        if part:
            yield msgspec.json.encode(_Marker(part)) + b"\n"
        for entry in entries:
            if isinstance(entry, bytes):  # it keeps one line, so that `restore` can name it
                yield (entry.strip().replace(b"\n", b"\\n") or b"null") + b"\n"
            else:
                yield encode(entry)[1] + b"\n"


def from_lines(lines: Iterable[bytes]) -> tuple[Header, Parts]:
    """Read an export. An error names the line."""
    header, part = None, ""
    parts: Parts = {"": []}
    for number, line in enumerate(lines, 1):
        try:
            data = line.removeprefix(BOM_UTF8).strip()
            if not data:
                continue
            if header is None:
                header = msgspec.json.decode(data, type=Header)
            elif (call_id := msgspec.json.decode(data, type=_Marker).subagent) is None:
                parts[part].append(decode(data))
            elif is_call_id(call_id) and call_id not in parts:
                part, parts[call_id] = call_id, []
            else:
                raise InvalidInput(f"{call_id!r:.80} is not the id of a further call.")
        except (TurnlogError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise InvalidInput(f"Line {number} is not part of a turnlog export: {error}") from error
    if header is None or not parts[""]:
        raise InvalidInput("The export holds no entries.")
    if header.entries != _count(parts):
        raise InvalidInput(
            f"The export should hold {header.entries:,} entries, but holds {_count(parts):,}: "
            "it was cut short or edited."
        )
    return header, parts


def _count(parts: Mapping[str, Sized]) -> int:
    return sum(map(len, parts.values()))
