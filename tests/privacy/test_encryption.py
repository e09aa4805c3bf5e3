"""An encrypted store holds no plain text, refuses a wrong key, and changes its keys in use."""

import asyncio
import base64
import inspect

import pytest

from tests.kit import Process, S, agent_of, texts
from tests.privacy.database import NEW, OLD
from turnlog import (
    Batch,
    InvalidInput,
    Key,
    Message,
    Sessions,
    Store,
    StoreError,
    WrongKey,
)
from turnlog.harness import Notes
from turnlog.stores import Encrypted, MemoryStore, Query, SQLiteStore, open_store
from turnlog.stores.changes import FeedStore
from turnlog.stores.keys import session_id
from turnlog.testing import call

NOTE = call("save_note", name="diet", text="SECRET_note_")
LABELS = {"tenant": "SECRET_label_"}


async def fill(store):
    """Two sessions and a note. Another user has only a note, which no listing leads to."""
    async with agent_of(NOTE, "OK", NOTE, then="OK", store=store, middleware=[Notes()]) as agent:
        await agent.run("SECRET_title_", labels=LABELS, **S)
        await agent.steer("SECRET_steer_", **S)
        await agent.takeover("s", by="SECRET_operator_")
        await agent.run("Hi", session="gone", user="bo")
        await agent.delete("gone", user="bo")
        await agent.run("Hi", session="other")


async def assert_whole(store):
    async with Sessions(store) as sessions:
        assert await texts(sessions) == ["SECRET_title_", "OK", "SECRET_steer_"]
        [info] = await sessions.sessions(labels=LABELS)
        assert (info.title, info.operator) == ("SECRET_title_", "SECRET_operator_")
        assert await Notes.read(sessions.store, "bo") == {"diet": "SECRET_note_"}
        await sessions.export("s")


def test_encrypted_decides_on_every_method_of_a_store():
    methods = {
        name for name, _ in inspect.getmembers(FeedStore, callable) if not name.startswith("_")
    }
    assert methods - vars(Encrypted).keys() == set()


async def test_nothing_is_plain(database):
    await fill(Encrypted(database.url, [NEW]))
    assert database.secrets() == set()
    await assert_whole(Encrypted(database.url, [NEW]))


async def test_rotation_encrypts_a_plain_store_and_then_changes_its_key(database):
    await fill(database.url)
    assert database.secrets() == {"title", "steer", "note", "label", "operator"}
    for keys in [OLD], [NEW, OLD]:
        await assert_whole(Encrypted(database.url, keys))
        async with Sessions(Encrypted(database.url, keys)) as sessions:
            listed = await sessions.sessions()
            assert await sessions.rotate_keys() > 0
            assert await sessions.rotate_keys() == 0
            assert await sessions.sessions() == listed
        assert database.secrets() == set()
        await assert_whole(Encrypted(database.url, keys[:1]))
    with pytest.raises(WrongKey):
        await assert_whole(Encrypted(database.url, [OLD]))


async def test_a_rotation_goes_on_after_an_interruption_at_any_point():
    for stop in range(1, 8):
        inner = MemoryStore()
        await fill(Encrypted(inner, [OLD]))

        def interrupt(count, stop=stop):
            if count == stop:
                raise InterruptedError

        with pytest.raises(InterruptedError):
            await Encrypted(inner, [NEW, OLD]).rotate(interrupt)
        await assert_whole(Encrypted(inner, [NEW, OLD]))
        await Encrypted(inner, [NEW, OLD]).rotate()
        await assert_whole(Encrypted(inner, [NEW]))


async def test_turns_go_on_during_a_rotation(store_url):
    inner = open_store(store_url)
    await agent_of("OK", store=Encrypted(inner, [OLD])).run("First", **S)
    async with agent_of(then="OK", store=Encrypted(inner, [NEW, OLD])) as agent:
        await asyncio.gather(agent.rotate_keys(), *(agent.run("More", **S) for _ in range(5)))
        after = Sessions(Encrypted(inner, [NEW]))
        assert await texts(after) == ["First", "OK", *["More", "OK"] * 5]
        assert [info.turns for info in await after.sessions()] == [6]


async def test_a_rotation_does_not_bring_back_what_is_redacted_meanwhile():
    class Overtaken(MemoryStore):
        meanwhile = None

        async def overwrite(self, key, batch, entries):
            if not key.part and (action := self.meanwhile):
                self.meanwhile = None
                await action()
            await super().overwrite(key, batch, entries)

    inner = Overtaken()
    await agent_of("OK", store=Encrypted(inner, [OLD])).run(Message.user("Card", id="m"), **S)
    sessions = Sessions(Encrypted(inner, [NEW, OLD]))
    inner.meanwhile = lambda: sessions.redact("s", "m")
    await sessions.rotate_keys()
    assert await texts(Sessions(Encrypted(inner, [NEW]))) == ["[redacted]", "OK"]


@pytest.mark.parametrize("keys", [[OLD], None])
async def test_a_wrong_key_or_none_is_a_clear_error_and_changes_nothing(database, keys):
    await fill(Encrypted(database.url, [NEW]))
    before = await Sessions(right := Encrypted(database.url, [NEW])).export("s")
    async with agent_of(store=Encrypted(database.url, keys) if keys else database.url) as agent:
        attempts = [
            agent.run("SECRET_new_", **S),
            agent.run("SECRET_new_", session="new"),
            agent.steer("SECRET_new_", **S),
            agent.history("s"),
            agent.latest_turn("s"),
            agent.export("s"),
            agent.sessions(),
            agent.redact("s", "m"),
            agent.erase_user("default"),
            agent.delete("s"),
            agent.prune(0),
            *([agent.rotate_keys()] if keys else []),
        ]
        for attempt in attempts:
            with pytest.raises(WrongKey, match="TURNLOG_KEYS"):
                await attempt
    assert database.secrets() == set()
    assert await Sessions(right).export("s") == before
    assert len(await right.sessions(Query())) == 2
    await assert_whole(right)


async def test_a_key_that_was_dropped_too_early_is_named():
    inner = MemoryStore()
    await fill(Encrypted(inner, [OLD]))
    await agent_of("OK", store=Encrypted(inner, [NEW, OLD])).run("Hi", session="new")
    early = Sessions(Encrypted(inner, [NEW]))
    for attempt in early.history("s"), early.rotate_keys():
        with pytest.raises(WrongKey, match=r"with the key \w{12}, and the keys given are \w{12}"):
            await attempt
    await assert_whole(Encrypted(inner, [NEW, OLD]))


@pytest.mark.parametrize("change", ["flipped", "reordered", "moved"])
async def test_an_entry_that_was_tampered_with_is_refused(change):
    inner, key = MemoryStore(), Key("ada", "s")
    store = Encrypted(inner, [NEW])
    for each in key, Key("bo", "s"):
        await store.append(each, Batch("log", 0, [b"one", b"two"]))
    one, two = (await inner.read(key, 0, 2)).entries
    [foreign] = (await inner.read(Key("bo", "s"), 0, 1)).entries
    wrong = {"flipped": one[:-1] + bytes([one[-1] ^ 1]), "reordered": two, "moved": foreign}
    await inner.overwrite(key, Batch("log", 2, ()), {1: wrong[change]})
    with pytest.raises(StoreError, match="damaged"):
        await store.read(key, 0, 1)


@pytest.mark.parametrize("keys", [[], NEW, [b"short"], ["hunter2" * 4], [NEW, None], "a" * 64])
def test_keys_of_another_form_are_refused_and_not_shown(keys):
    with pytest.raises(InvalidInput, match=r"32 bytes|one or more keys") as raised:
        Encrypted("memory://", keys)
    assert "hunter2" not in str(raised.value)


async def test_keys_come_from_the_environment(file, monkeypatch):
    await fill(Encrypted(file.url, [OLD]))
    monkeypatch.setenv("TURNLOG_KEYS", f" {base64.b64encode(NEW).decode()},\r\n{OLD.hex()}\n")
    await assert_whole(file.url)
    await assert_whole(SQLiteStore(file.url.removeprefix("sqlite:///")))
    monkeypatch.setenv("TURNLOG_KEYS", "")
    with pytest.raises(InvalidInput, match="TURNLOG_KEYS must list"):
        open_store(file.url)


class Reversing:
    """Encrypts as a user might have done by the manual of 0.1: the entries, and nothing else."""

    acquire = Store.acquire

    async def append(self, key, batch):
        return await super().append(key, batch.replace(entries=[e[::-1] for e in batch.entries]))

    async def read(self, key, after, limit):
        page = await super().read(key, after, limit)
        return page.replace(entries=[entry[::-1] for entry in page.entries])


class Wrapper(Reversing, Process):
    pass


class Subclass(Reversing, SQLiteStore):
    pass


@pytest.mark.parametrize("kind", [Wrapper, Subclass])
async def test_a_store_that_encrypts_its_own_entries_is_given_no_plain_text(file, kind):
    inner = open_store(file.url)
    async with agent_of(then="OK", store=kind(inner if kind is Wrapper else inner.path)) as agent:
        await agent.run(Message.user("SECRET_title_", id="m"), **S)
        await agent.append(*["An operator"] * 9, Message.user("SECRET_late_"), session="late")
        assert [info.title for info in await agent.sessions()] == ["SECRET_late_", "SECRET_title_"]
        with pytest.raises(InvalidInput, match="overwrite"):  # the inherited one would not encrypt
            await agent.redact("s", "m")
        assert file.secrets() == set()
    await inner.aclose()


async def test_a_rotation_does_not_put_off_an_expiry(redis_server):
    url = redis_server.empty_store()
    await agent_of("OK", store=f"{url}&expire=1000").run("Hi", **S)
    name = redis_server.cli("KEYS", f"{url.partition('=')[2]}:*:{session_id(Key('default', 's'))}")
    async with Sessions(Encrypted(url, [NEW])) as sessions:
        assert await sessions.rotate_keys()
    assert 0 < int(redis_server.cli("TTL", name)) <= 1000


async def test_without_the_key_a_search_by_label_fails_and_does_not_come_back_empty(sqlite_url):
    await fill(Encrypted(sqlite_url, keys=[OLD]))
    async with Sessions(sqlite_url) as keyless:
        for finding in keyless.unresolved, lambda: keyless.sessions(labels=LABELS):
            with pytest.raises(WrongKey):
                await finding()
