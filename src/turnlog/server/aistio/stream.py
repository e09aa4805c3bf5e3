"""The gRPC stream to the control plane: events and heartbeats go up, and aborts come down."""

import asyncio
import time
from contextlib import aclosing, suppress
from hashlib import sha256
from typing import Any

from turnlog import InvalidInput, Sessions, UnknownSession, __version__
from turnlog.errors import needs_extra
from turnlog.server.aistio.identity import CAPABILITIES, RUNTIME, TOKEN_HEADER, Identity, key_of
from turnlog.server.aistio.reports import Reports
from turnlog.server.wire import Json

with needs_extra("aistio"):
    import grpc

    from turnlog.server.aistio.schema import CONNECT, Downstream, Upstream

FEED = "aistio"
REPLY_SECONDS = 30.0


class Stream:
    """One connection. The feed moves on only past what the control plane has stored."""

    def __init__(self, sessions: Sessions, identity: Identity, *, acks: bool) -> None:
        self._sessions, self._identity, self._expects_acks = sessions, identity, acks
        self._writing = asyncio.Lock()
        self._acks: asyncio.Queue[Any] = asyncio.Queue()
        self.has_delivered = False

    async def run(self, target: str, *, tls: bool, heartbeat_seconds: float) -> None:
        """Connect and report, until something fails."""
        channel = (
            grpc.aio.secure_channel(target, grpc.ssl_channel_credentials())
            if tls
            else grpc.aio.insecure_channel(target)
        )
        async with channel:
            connect = channel.stream_stream(
                CONNECT, Upstream.SerializeToString, Downstream.FromString
            )
            self._call: Any = connect(metadata=[(TOKEN_HEADER, self._identity.token)])
            about = {"runtime": RUNTIME, "version": __version__, "capabilities": CAPABILITIES}
            async with asyncio.timeout(REPLY_SECONDS):
                await self._write(connect=about)
                greeting = (await self._read()).connect_ack
            if not greeting.accepted:
                raise ConnectionRefusedError(
                    f"Aistio refused this instance: {greeting.reason!r:.200}"
                )
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen())
                group.create_task(self._report())
                while True:
                    await asyncio.sleep(heartbeat_seconds)
                    await self._write(heartbeat={"timestamp": _now()})

    async def _listen(self) -> None:
        while True:
            message = await self._read()
            if message.HasField("event_ack") and self._expects_acks:
                self._acks.put_nowait(message.event_ack)
            elif message.command.name == "abort":
                with suppress(UnknownSession, InvalidInput):
                    user, session, _ = await key_of(self._sessions, message.command.session_id)
                    await self._sessions.cancel(session, user=user)

    async def _report(self) -> None:
        reports = Reports(self._sessions)
        async with aclosing(self._sessions.feed(FEED)) as feed:
            async for batch in feed:
                async for events in reports.of(batch):
                    async with asyncio.timeout(REPLY_SECONDS):
                        await self._deliver(events)
                self.has_delivered = True
        raise ConnectionAbortedError("The agent was closed, and its feed with it.")

    async def _deliver(self, events: list[Json]) -> None:
        lasts = {event["session_id"]: event["seq"] for event in events}
        id = sha256(repr((events[0]["seq"], lasts)).encode()).hexdigest()[:32]  # same on a retry
        await self._write(event_report={"id": id, "events": events})
        if not self._expects_acks:
            return
        while (ack := await self._acks.get()).id != id:
            pass
        stored = {cursor.session_id: cursor.seq for cursor in ack.committed}
        if any(stored.get(session, 0) < seq for session, seq in lasts.items()):
            raise ConnectionError(f"Aistio did not store a report: {ack.error!r:.200}")

    async def _write(self, **payload: Json) -> None:
        who = self._identity
        meta = {"agent": who.agent, "instance": who.instance, "timestamp": _now()}
        meta |= {"namespace": who.namespace, "tenant": who.tenant}
        async with self._writing:
            await self._call.write(Upstream(meta=meta, **payload))

    async def _read(self) -> Any:
        if (message := await self._call.read()) is grpc.aio.EOF:
            raise ConnectionResetError("Aistio closed the stream.")
        return message


def _now() -> int:
    return round(time.time() * 1000)
