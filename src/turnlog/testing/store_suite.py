"""The checks that every store must pass, for its author to run under pytest."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from turnlog.errors import Conflict
from turnlog.stores.protocol import INBOX, Batch, Key, Query, SessionInfo, SessionStatus, Store

T = TypeVar("T")

KEY = Key("ada", "s1")
INBOX_KEY = KEY.sibling(INBOX)
LONG = 600
PATIENCE = 30


def _check(body: Callable[[Any, Store], Coroutine[Any, Any, None]]) -> Callable[[Any, Store], None]:
    """Run a check on a loop of its own, so that the suite needs no async plugin."""

    @functools.wraps(body)
    def test(self: Any, store: Store) -> None:
        async def run() -> None:
            try:
                await body(self, store)
            finally:
                await store.aclose()

        asyncio.run(run())

    return test


class StoreSuite:
    """Checks a store. Subclass it as `Test…`, with a fixture `store` that gives an empty one."""

    @_check
    async def test_an_unknown_log_reads_as_empty(self, store: Store) -> None:
        _same(await _log(store, KEY), ("", 0, []))
        _same(await store.sessions(Query()), [])

    @_check
    async def test_entries_come_back_in_order_and_in_pages(self, store: Store) -> None:
        entries = [b"%d" % number for number in range(12)]
        await store.append(KEY, Batch("log", 0, entries[:11]))
        await store.append(KEY, Batch("log", 11, entries[11:]))
        for after, limit in (0, 12), (0, 0), (0, 1), (3, 8), (9, 2**31), (12, 5), (99, 5):
            _same(await _log(store, KEY, after, limit), ("log", 12, entries[after:][:limit]))

    @_check
    async def test_an_overwrite_is_fenced_and_whole(self, store: Store) -> None:
        if type(store).overwrite is Store.overwrite:
            return
        await _list(store, _row(KEY, 1), b"a")
        await store.append(KEY, Batch("log", 1, [b"b", b"c"]))
        await store.append(INBOX_KEY, Batch("inbox", 0, [b"x"]))
        for refused in Batch("log", 2, [b"d"]), Batch("other", 3, ()), Batch("log", 3, (), "late"):
            with suppress(Conflict):
                await store.overwrite(KEY, refused, {1: b"refused"})
            _same(await _log(store, KEY), ("log", 3, [b"a", b"b", b"c"]))
        await store.overwrite(KEY, Batch("log", 3, [b"d"]), {3: b"\0long", 1: b"A"})
        await store.overwrite(KEY, Batch("log", 4, (), info=_row(KEY, 2)), {2: b"B"})
        _same(await _log(store, KEY), ("log", 4, [b"A", b"B", b"\0long", b"d"]))
        _same(await _log(store, INBOX_KEY), ("inbox", 1, [b"x"]))
        _same(await store.sessions(Query()), [_row(KEY, 2)])

    @_check
    async def test_every_log_is_listed(self, store: Store) -> None:
        if type(store).logs is Store.logs:
            return
        keys = [KEY, INBOX_KEY, KEY.sibling("call_1.snapshot"), Key.of_user("bo", "notes")]
        for number, key in enumerate(keys):
            await store.append(key, Batch(f"log{number}", 0, [b"a"]))
        found = {(await _log(store, key))[0] async for key in store.logs()}
        _same(found, {"log0", "log1", "log2", "log3"})

    @_check
    async def test_entries_are_any_bytes(self, store: Store) -> None:
        entries = [bytes(range(256)), b"", b"\r\n\0", bytes(range(251)) * 8000, *[b"x"] * 10_000]
        await store.append(KEY, Batch("log", 0, entries))
        _same(await _log(store, KEY, 0, 20_000), ("log", len(entries), entries))

    @_check
    async def test_large_entries_come_whole_though_in_short_pages(self, store: Store) -> None:
        entries = [b"a", *(bytes([number]) * 3_000_000 for number in range(4)), b"z"]
        await store.append(KEY, Batch("log", 0, entries))
        found: list[bytes] = []
        while page := (await store.read(KEY, len(found), 100)).entries:
            found += page
        _same(found, entries)

    @_check
    async def test_names_are_any_text_and_never_collide(self, store: Store) -> None:
        long = "".join(chr(0x20000 + number * 7) for number in range(4095))
        names = ["", "a", "A", "a ", "a\0", "a\0b", "\0b", "a:b", "b", ":b", "a:", "é", "e\u0301"]
        names += ["{a}", "*", "%", "'; --", "../a", "\n", INBOX, long + "1", long + "2"]
        pairs = [(a, b) for name in names for a, b in ((name, "b"), ("a", name), (name, name))]
        keys = [Key(*pair) for pair in dict.fromkeys([*pairs, ("ab", ""), ("", "ab")])]
        rows = [_row(key, number).replace(title=key.session) for number, key in enumerate(keys)]
        for key, row in zip(keys, rows, strict=True):
            await _list(store, row, repr(key).encode())
        for key in keys:
            _same(await _log(store, key), ("log", 1, [repr(key).encode()]))
        for name in names:
            own = [row for row in reversed(rows) if row.user == name]
            _same(await store.sessions(Query(user=name)), own)

    @_check
    async def test_a_wrong_version_or_log_id_is_refused_whole(self, store: Store) -> None:
        await _refused(store.append(KEY, Batch("log", 1, [b"early"])))
        await store.lease(KEY, "writer", LONG)
        await store.append(KEY, Batch("log", 0, [b"a", b"b"], "writer", _row(KEY, 1)))
        for log_id, expected in ("log", 0), ("log", 1), ("log", 3), ("other", 0), ("other", 2):
            batch = Batch(log_id, expected, [b"x", b"y"], "writer", _row(KEY, 2), release=True)
            await _refused(store.append(KEY, batch))
        _same(await _log(store, KEY), ("log", 2, [b"a", b"b"]))
        _same(await store.sessions(Query()), [_row(KEY, 1)])
        _same(await store.lease(KEY, "rival", LONG), False)

    @_check
    async def test_one_of_many_racing_appends_wins(self, store: Store) -> None:
        async def attempt(entry: bytes, version: int) -> list[bytes]:
            try:
                await store.append(INBOX_KEY, Batch("log", version, [entry, entry]))
            except Conflict:
                return []
            return [entry, entry]

        written: list[bytes] = []
        for version in 0, 2, 4:
            results = await _race(store, [attempt(b"%d" % n, version) for n in range(8)])
            written += [entry for result in results for entry in result]
            _same(await _log(store, INBOX_KEY), ("log", version + 2, written))

    @_check
    async def test_one_of_many_racing_owners_gets_the_lease(self, store: Store) -> None:
        results = await _race(store, [store.lease(KEY, f"owner{n}", LONG) for n in range(8)])
        _same(sum(results), 1)

    @_check
    async def test_a_lease_covers_all_parts_of_one_session(self, store: Store) -> None:
        child = KEY.sibling("child")
        await _refused(store.append(KEY, Batch("log", 0, [b"a"], "first")))
        _same([await store.lease(KEY, "first", LONG) for _ in range(2)], [True, True])
        _same(await store.lease(child, "second", LONG), False)
        _same(await store.lease(Key("bob", KEY.session), "second", LONG), True)
        await _refused(store.append(child, Batch("log", 0, [b"a"], "second")))
        await store.append(child, Batch("child", 0, [b"c"], "first"))
        await store.append(INBOX_KEY, Batch("inbox", 0, [b"m"]))
        _same(await _log(store, child), ("child", 1, [b"c"]))
        _same(await _log(store, KEY), ("", 0, []))

    @_check
    async def test_a_lease_that_ran_out_counts_until_it_is_taken(self, store: Store) -> None:
        await store.lease(KEY, "first", 0.01)
        await asyncio.sleep(0.05)
        await store.append(KEY, Batch("log", 0, [b"a"], "first"))
        _same(await store.renew(KEY, "first", LONG), True)
        _same(await store.lease(KEY, "second", LONG), False)

    @_check
    async def test_a_takeover_fences_the_old_writer_for_good(self, store: Store) -> None:
        await store.lease(KEY, "first", 0.05)
        async with asyncio.timeout(PATIENCE):
            while not await store.lease(KEY, "second", LONG):
                await asyncio.sleep(0.02)
        for second_holds in True, False:
            await _refused(store.append(KEY, Batch("log", 0, [b"a"], "first")))
            _same([await store.renew(KEY, "first", seconds) for seconds in (LONG, 0)], [False] * 2)
            _same(await store.renew(KEY, "second", 0), second_holds)

    @_check
    async def test_leases_are_renewed_together(self, store: Store) -> None:
        keys = [Key("ada", f"s{number}") for number in range(60)]
        for key in keys[:-1]:
            await store.lease(key, key.session, 0.01)
        await asyncio.sleep(0.05)
        owners = [key.session if number % 3 else "other" for number, key in enumerate(keys)]
        held = [owner != "other" for owner in owners[:-1]] + [False]
        _same(await store.renew_many(list(zip(keys, owners, strict=True)), LONG), held)
        _same([not await store.lease(key, "rival", LONG) for key in keys], held)

    @_check
    async def test_the_time_is_in_unix_seconds_if_it_is_given(self, store: Store) -> None:
        for page in await store.read(KEY, 0, 0), await store.acquire(KEY, "writer", LONG, 0, 0):
            if page and page.now is not None:
                _same(abs(page.now - time.time()) < 86400, True)

    @_check
    async def test_an_append_can_release_the_lease(self, store: Store) -> None:
        await store.lease(KEY, "first", LONG)
        await store.append(KEY, Batch("log", 0, [b"a"], "first", release=True))
        _same(await store.renew(KEY, "first", LONG), False)
        await _refused(store.append(KEY, Batch("log", 1, [b"b"], "first")))
        _same(await store.lease(KEY, "second", LONG), True)

    @_check
    async def test_a_lease_alone_makes_no_session(self, store: Store) -> None:
        await store.lease(KEY, "first", LONG)
        _same(await store.sessions(Query()), [])
        _same(await store.renew(KEY, "first", 0), True)
        _same((await _log(store, KEY), await store.sessions(Query())), (("", 0, []), []))
        _same(await store.lease(KEY, "second", LONG), True)

    @_check
    async def test_acquire_leases_and_reads(self, store: Store) -> None:
        await store.append(KEY, Batch("log", 0, [b"a", b"b", b"c"]))
        page = await store.acquire(KEY, "first", LONG, 1, 1)
        _same(page and (page.log_id, page.version, list(page.entries)), ("log", 3, [b"b"]))
        _same(await store.acquire(KEY, "second", LONG, 0, 1), None)

    @_check
    async def test_the_inbox_version_is_true_if_it_is_given(self, store: Store) -> None:
        for count in 0, 1, 2:
            page = await store.acquire(KEY, "writer", LONG, 0, 0)
            appended = await store.append(KEY, Batch("log", count, [b"a"], "writer"))
            given = {page and page.mail, appended, (await store.read(KEY, 0, 0)).mail}
            _same(given | {None, count}, {None, count})
            posted = await store.append(INBOX_KEY, Batch("inbox", count, [b"m"]))
            _same({posted, None, count + 1}, {None, count + 1})

    @_check
    async def test_an_append_checks_the_inbox_if_the_store_says_so(self, store: Store) -> None:
        if store.checks_mail:
            await store.append(KEY, Batch("log", 0, [b"a"], mail=0))
            await store.append(INBOX_KEY, Batch("inbox", 0, [b"m"]))
            await _refused(store.append(KEY, Batch("log", 1, [b"b"], mail=0)))
            await store.append(KEY, Batch("log", 1, [b"c"], mail=1))
            _same(await _log(store, KEY), ("log", 2, [b"a", b"c"]))

    @_check
    async def test_deleting_a_part_leaves_the_rest(self, store: Store) -> None:
        snapshot = KEY.sibling("snapshot")
        await store.lease(KEY, "writer", LONG)
        await store.append(KEY, Batch("log", 0, [b"a"], "writer", _row(KEY, 1)))
        await store.append(snapshot, Batch("old", 0, [b"1", b"2"], "writer"))
        await store.delete(snapshot)
        await store.append(snapshot, Batch("new", 0, [b"3"], "writer"))
        _same(await _log(store, snapshot), ("new", 1, [b"3"]))
        _same(await _log(store, KEY), ("log", 1, [b"a"]))
        _same(await store.sessions(Query()), [_row(KEY, 1)])

    @_check
    async def test_deleting_a_session_removes_all_of_it_and_no_more(self, store: Store) -> None:
        neighbour = Key(KEY.user, KEY.session + "0")
        await _list(store, _row(neighbour, 1))
        await store.lease(KEY, "old", LONG)
        await store.append(KEY, Batch("log", 0, [b"a"], "old", _row(KEY, 2, "waiting", due=0)))
        for part in INBOX, "child":
            await store.append(KEY.sibling(part), Batch("log", 0, [b"a"]))
        await store.delete(KEY)
        await store.delete(KEY)
        for part in "", INBOX, "child":
            _same(await _log(store, KEY.sibling(part)), ("", 0, []))
        _same(await store.sessions(Query()), [_row(neighbour, 1)])
        _same(await store.sessions(Query(due=9)) + await store.sessions(Query(None, "waiting")), [])
        await _refused(store.append(KEY, Batch("log", 0, [b"b"], "old")))
        await _list(store, _row(KEY, 3), b"new")
        _same(await _log(store, KEY), ("log", 1, [b"new"]))
        _same(await _log(store, neighbour), ("log", 1, [b"a"]))

    @_check
    async def test_the_list_shows_the_latest_row_only(self, store: Store) -> None:
        await store.lease(KEY, "writer", LONG)
        await store.append(KEY, Batch("log", 0, [b"a"], "writer", _row(KEY, 2, "running", due=0)))
        done = _row(KEY, 1).replace(agent="support", title="你好", turns=1, reason="completed")
        await store.append(KEY, Batch("log", 1, [b"b"], "writer", done))
        await store.append(KEY, Batch("log", 2, [b"c"], "writer"))
        _same(await store.sessions(Query()), [done])
        _same(await store.sessions(Query(due=9)) + await store.sessions(Query(None, "running")), [])

    @_check
    async def test_the_list_filters_and_pages_through_ties(self, store: Store) -> None:
        statuses: list[SessionStatus] = ["idle", "running", "waiting", "waiting"]
        rows = [
            _row(Key(f"u{n % 3}", f"s{n}"), 1.7e9 + n // 5 / 1e6, statuses[n % 4], due)
            for n, due in enumerate([None, 0, 50.5, None, None, 0, 99, 70] * 5)
        ]
        for row in rows:
            await _list(store, row)
        for query in (
            *(Query(), Query(user="u1"), Query(user="nobody"), Query(status="idle")),
            Query(limit=2**63 - 1),
            *(Query(status="waiting"), Query(user="u2", status="running"), Query(due=0)),
            *(Query(due=70), Query(user="u0", due=60), Query(updated_before=rows[17].updated_at)),
        ):
            whole, expected = await store.sessions(query), query.select(rows)
            _same(set(whole), set(expected))
            _same([row.updated_at for row in whole], [row.updated_at for row in expected])
            for start in range(0, len(whole) + 1, 3):
                page = query.replace(after=whole[start - 1] if start else None, limit=3)
                _same(await store.sessions(page), whole[start : start + 3])

    @_check
    async def test_a_watcher_sees_appends_to_a_log_and_to_an_inbox(self, store: Store) -> None:
        for key in KEY, INBOX_KEY:
            for version in 0, 1:
                async with _noticed(store, key):
                    await store.append(key, Batch("log", version, [b"a"]))

    @_check
    async def test_a_watcher_sees_a_release_and_a_deletion(self, store: Store) -> None:
        for version in 0, 1:
            await store.lease(KEY, "writer", LONG)
            async with _noticed(store, KEY):
                await store.renew(KEY, "writer", 0)
            await store.append(KEY, Batch("log", version, [b"a"]))
        async with _noticed(store, KEY):
            await store.delete(KEY)

    @_check
    async def test_a_change_just_after_watch_returns_is_not_missed(self, store: Store) -> None:
        woken = asyncio.Event()
        stop = store.watch(KEY, woken.set)
        await store.append(KEY, Batch("log", 0, [b"a"]))
        await asyncio.wait_for(woken.wait(), PATIENCE)
        stop()

    @_check
    async def test_a_stopped_watcher_is_left_alone(self, store: Store) -> None:
        woken = asyncio.Event()
        store.watch(KEY, woken.set)()
        async with _noticed(store, KEY):
            await store.append(KEY, Batch("log", 0, [b"a"]))
        _same(woken.is_set(), False)

    @_check
    async def test_it_works_again_after_closing(self, store: Store) -> None:
        await store.append(KEY, Batch("log", 0, [b"a"]))
        await store.aclose()
        await store.aclose()
        _same(await _log(store, KEY), ("log", 1, [b"a"]))


def _same(actual: object, expected: object) -> None:
    # pytest explains a failed `assert` only in the modules that it collects.
    if actual != expected:
        raise AssertionError(f"The store gave {actual!r:.600}\nand not {expected!r:.600}")


async def _refused(append: Awaitable[object]) -> None:
    try:
        await append
    except Conflict:
        return
    raise AssertionError("The store took an append that it must refuse with Conflict.")


async def _log(
    store: Store, key: Key, after: int = 0, limit: int = 100
) -> tuple[str, int, list[bytes]]:
    page = await store.read(key, after, limit)
    return page.log_id, page.version, list(page.entries)


def _row(
    key: Key, at: float, status: SessionStatus = "idle", due: float | None = None
) -> SessionInfo:
    return SessionInfo(key.user, key.session, status, 1.0, float(at), due=due)


async def _list(store: Store, row: SessionInfo, entry: bytes = b"a") -> None:
    key = Key(row.user, row.session)
    _same(await store.lease(key, "writer", LONG), True)
    await store.append(key, Batch("log", 0, [entry], "writer", row, release=True))


async def _race(store: Store, calls: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the calls at once, each on a loop of its own if the store says that it can."""
    if store.any_loop:
        return await asyncio.gather(*(asyncio.to_thread(asyncio.run, call) for call in calls))
    return await asyncio.gather(*calls)


@asynccontextmanager
async def _noticed(store: Store, key: Key) -> AsyncIterator[None]:
    """Require a wake-up for the change that the block makes."""
    woken = asyncio.Event()
    stop = store.watch(key, woken.set)
    try:
        await asyncio.sleep(0.15)  # The wake-up of a new subscription must not count.
        woken.clear()
        yield
        await asyncio.wait_for(woken.wait(), PATIENCE)
    finally:
        stop()
