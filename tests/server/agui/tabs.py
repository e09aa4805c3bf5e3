"""A browser tab: the real client's memory between runs, with every event checked on the way."""

import asyncio
import copy
import json
import uuid
from collections import defaultdict

from ag_ui.core import Event
from pydantic import BaseModel, TypeAdapter

_EVENT = TypeAdapter(Event)

CONFIRM = {
    "name": "confirm_order",
    "description": "Ask the user.",
    "parameters": {"type": "object", "properties": {"item": {"type": "string"}}},
}


def unknown_fields(value):
    if isinstance(value, list):
        return [name for item in value for name in unknown_fields(item)]
    if not isinstance(value, BaseModel):
        return []
    return [*(value.model_extra or ()), *unknown_fields(list(vars(value).values()))]


def checked(event):
    """The event, if the protocol's own types take every field of it."""
    assert not unknown_fields(_EVENT.validate_python(event)), event
    assert None not in event.values(), event
    return event


def user(content, id=None):
    return {"id": id or uuid.uuid4().hex, "role": "user", "content": content}


def result(call_id, content, **fields):
    return {
        "id": uuid.uuid4().hex,
        "role": "tool",
        "toolCallId": call_id,
        "content": content,
    } | fields


def resolved(interrupt, payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


class Run(list):
    """The events of one run."""

    @property
    def types(self):
        return [event["type"] for event in self]

    @property
    def outcome(self):
        assert self[-1]["type"] == "RUN_FINISHED", self[-1]
        return self[-1]["outcome"]

    @property
    def error(self):
        assert self[-1]["type"] == "RUN_ERROR", self[-1]
        return self[-1]["code"]

    def of(self, kind):
        return [event for event in self if event["type"] == kind]


class Tab:
    def __init__(self, driver, client, name):
        self.driver, self.client, self.name = driver, client, name
        self.messages, self.state, self.interrupts = [], {}, []
        self.got = defaultdict(asyncio.Event)

    def duplicate(self):
        other = copy.copy(self)
        other.messages = copy.deepcopy(self.messages)
        return other

    @property
    def chat(self):
        """What a stock UI shows as speech."""
        spoken = (m for m in self.messages if m["role"] in ("user", "assistant"))
        return [m["content"] for m in spoken if m.get("content") and "subagentRunId" not in m]

    async def say(self, text, **parameters):
        self.messages.append(user(text))
        return await self.run(**parameters)

    async def run(self, leave_at=None, **parameters):
        config = {
            "url": f"{self.client.url}/agui",
            "headers": {"x-user": self.name},
            "threadId": "s",
            "initialMessages": self.messages,
            "initialState": self.state,
        }
        order = {"config": config, "interrupts": self.interrupts, "parameters": parameters}
        run = Run()
        async with self.client.http.post(self.driver, json=order | {"leaveAt": leave_at}) as reply:
            async for line in reply.content:
                if event := (last := json.loads(line)).get("event"):
                    run.append(checked(event))
                    self.got[event["type"]].set()
        assert (last["error"], last["warnings"]) == (None, []), run
        self.messages, self.state = last["messages"], last["state"]
        self.interrupts = last["interrupts"]
        return run


async def post(client, *messages, name="boss", **fields):
    """A run as a client of its own making asks for it, with no memory and no checks."""
    body = {"threadId": "s", "runId": uuid.uuid4().hex, "messages": messages} | fields
    async with client.of(name).request("POST", "/agui", json=body) as response:
        text = await response.text()
    assert response.status == 200, text
    frames = [frame for frame in text.split("\n\n") if frame.startswith("data: ")]
    return Run(checked(json.loads(frame[6:])) for frame in frames)
