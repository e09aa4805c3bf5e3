"""The floor: a hand-written loop on pycurl and msgspec, with no features.

It validates nothing, has no leases, events or recovery, and commits once, at the end of a turn.
"""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack, closing

import msgspec
import pycurl

from benchmarks.runtimes import Heard, Runtime, Setup
from benchmarks.script import INSTRUCTIONS, lookup

PARAMETERS = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": PARAMETERS}}]


class Function(msgspec.Struct):
    name: str = ""
    arguments: str = ""


class Call(msgspec.Struct):
    index: int
    function: Function
    id: str = ""
    type: str = "function"


class Delta(msgspec.Struct):
    content: str = ""
    tool_calls: tuple[Call, ...] = ()


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


decode_chunk = msgspec.json.Decoder(Chunk).decode


def encoded(**message: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(message))


class ReplyReader:
    def __init__(self, heard: Heard) -> None:
        self.heard, self.calls, self.rest = heard, dict[int, Call](), b""

    def feed(self, data: bytes) -> None:
        *events, self.rest = (self.rest + data).split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                continue
            for choice in decode_chunk(event[6:]).choices:
                if choice.delta.content:
                    self.heard.text.append(choice.delta.content)
                for call in choice.delta.tool_calls:
                    if self.calls.setdefault(call.index, call) is not call:
                        self.calls[call.index].function.arguments += call.function.arguments


def new_handle(url: str) -> pycurl.Curl:
    curl = pycurl.Curl()
    headers = ["content-type: application/json", "authorization: Bearer none", "expect:"]
    curl.setopt(pycurl.URL, f"{url}/chat/completions")
    curl.setopt(pycurl.HTTPHEADER, headers)
    curl.setopt(pycurl.BUFFERSIZE, 2**17)
    curl.setopt(pycurl.FAILONERROR, True)
    return curl


class Memory:
    def __init__(self) -> None:
        self.sessions: dict[str, list[msgspec.Raw]] = defaultdict(list)

    def load(self, session: str) -> list[msgspec.Raw]:
        return self.sessions[session]

    def save(self, session: str, messages: list[msgspec.Raw]) -> None:
        self.sessions[session] += messages


class Sqlite:
    def __init__(self, path: str) -> None:
        import sqlite3

        self.db = sqlite3.connect(path)
        self.db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
            "CREATE TABLE IF NOT EXISTS messages (session, body);"
            "CREATE INDEX IF NOT EXISTS by_session ON messages (session);"
        )

    def load(self, session: str) -> list[msgspec.Raw]:
        rows = self.db.execute("SELECT body FROM messages WHERE session = ?", [session])
        return [msgspec.Raw(body) for (body,) in rows]

    def save(self, session: str, messages: list[msgspec.Raw]) -> None:
        with self.db:
            rows = [(session, bytes(message)) for message in messages]
            self.db.executemany("INSERT INTO messages VALUES (?, ?)", rows)

    def close(self) -> None:
        self.db.close()


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    http, idle = await stack.enter_async_context(pycurl.AsyncCurlMulti()), list[pycurl.Curl]()
    store = stack.enter_context(closing(Sqlite(setup.database))) if setup.database else Memory()
    system = encoded(role="system", content=INSTRUCTIONS)

    async def step(messages: list[msgspec.Raw], heard: Heard) -> list[Call]:
        body = {"model": "mock", "stream": True, "tools": TOOLS, "messages": messages}
        curl, reply = idle.pop() if idle else new_handle(setup.url), ReplyReader(heard)
        curl.setopt(pycurl.POSTFIELDS, msgspec.json.encode(body))
        curl.setopt(pycurl.WRITEFUNCTION, reply.feed)
        idle.append(await http.perform(curl))
        return list(reply.calls.values())

    async def act(call: Call) -> msgspec.Raw:
        output = await lookup(**msgspec.json.decode(call.function.arguments))
        return encoded(role="tool", tool_call_id=call.id, content=output)

    async def say(session: str, message: str, heard: Heard) -> None:
        earlier, new = store.load(session), [encoded(role="user", content=message)]
        while calls := await step([system, *earlier, *new], heard):
            new.append(encoded(role="assistant", tool_calls=calls))
            new += await asyncio.gather(*map(act, calls))
        store.save(session, [*new, encoded(role="assistant", content="".join(heard.text))])

    return Runtime(say)
