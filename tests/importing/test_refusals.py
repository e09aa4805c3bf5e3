"""A history that cannot be imported: the error names the place, and nothing is stored."""

import asyncio
import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.importing.histories import FORMATS, chat, java, message, result, state, use
from turnlog import InvalidInput, Sessions
from turnlog.importing import files, import_history

HI = b'{"role": "user", "content": "Hi"}\n'


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (b" \r\n", "The file is empty"),
        (b"[]", "holds no messages"),
        (b'{"name": "a package"}', "found no messages"),
        (b"[1]", r"^\[0\]: expected an object, but found a whole number \(1\)"),
        (HI + b"\n" + HI[:-5], "^line 3, column 29: not valid JSON: Unterminated string"),
        (HI + "你好".encode("gbk"), "^line 2: not UTF-8"),
        (HI + b'{"role": "robot", "content": ""}', "^line 2: the role 'robot'"),
        (HI + b'{"role": "user", "parts": ["Hi"]}', "^line 2: the field 'content' is missing"),
        (HI + b'{"role": "tool", "content": "x"}', "^line 2: a result must name its call"),
        (b'{"messages": []}\n' * 2, "^line 2: a second conversation"),
        (b'{"a": {"messages": []}, "b": {"messages": []}}', r"several conversations \(a, b\)"),
        (b"[" * 1_000_000, "nested too deeply|not valid JSON"),
        (b'{"turnlog": 1, "user": "u", "session": "s"}\n{"type": "what"}', "Line [12]"),
        (state(message("USER", use("c"))), r"^context\[0\].content\[0\]: a call must be"),
        (state(message("TOOL", result("c", state="odd"))), "the state 'odd'"),
        (state(message("ASSISTANT", use("c", name=5))), r"content\[0\].name: expected text"),
        (state(message("USER", {"type": "image", "source": {"data": "?"}})), "not base64"),
        ([object()], "dump SDK objects"),
        ("no/such/file", "Cannot read 'no/such/file'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_error_names_the_place_and_the_cause(sessions, source, error):
    with pytest.raises(InvalidInput, match=error):
        await import_history(source, sessions)
    assert await sessions.sessions() == []


async def test_a_file_over_the_limit_is_refused(sessions, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", len(HI))
    await import_history(HI, sessions)
    with pytest.raises(InvalidInput, match="over the limit"):
        await import_history(HI + b" ", sessions)


async def test_a_session_is_never_overwritten(store_url):
    async with Sessions(store_url) as sessions:
        both = (import_history(h(), sessions, session="s", user="u") for h in (java, chat))
        outcomes = await asyncio.gather(*both, return_exceptions=True)
        assert sorted(type(each).__name__ for each in outcomes) == ["Imported", "InvalidInput"]
        assert (await sessions.sessions())[0].turns == 2


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    return [slot for key in keys for slot in [(value, key), *slots(value[key])]]


@settings(max_examples=400)
@given(st.sampled_from(FORMATS), st.data())
def test_a_damaged_history_is_imported_or_refused_but_never_crashes(history, data):
    history = history()
    junk = [None, True, -1, 1.5, 10**30, "", "x", "\ud83d", [], {}, [[]], [{}], {"type": "x"}]
    for _ in range(2):
        parent, key = data.draw(st.sampled_from(found := slots(history)))
        other, other_key = data.draw(st.sampled_from(found))
        parent[key] = copy.deepcopy(data.draw(st.sampled_from([*junk, other[other_key]])))

    async def attempt():
        sessions = Sessions("memory://")
        try:
            made = await import_history(history, sessions, external=["pick_date"])
        except InvalidInput:
            assert await sessions.sessions() == []
        else:
            assert await Sessions(sessions.store).history(made.session, user=made.user)

    asyncio.run(attempt())


async def test_a_users_export_is_imported_one_named_session_at_a_time():
    old, new = Sessions("memory://"), Sessions("memory://")
    for name in "a", "b", "c":
        await old.append(f"In {name}", session=name, user="mei")
    data = await old.export_user("mei")
    for name in None, "d":
        with pytest.raises(InvalidInput, match=r"export of a user.*\['a', 'b', 'c'\]"):
            await import_history(data, new, session=name)
    await import_history(data, new, session="b")
    assert [(info.user, info.session) for info in await new.sessions()] == [("mei", "b")]
    assert await new.history("b", user="mei") == await old.history("b", user="mei")
