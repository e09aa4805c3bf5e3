"""Joining a control plane, and staying known to it for as long as the server runs."""

import asyncio
import logging
import os
import re
import socket
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from turnlog import Agent, InvalidInput
from turnlog.backoff import pause
from turnlog.server.aistio import identity
from turnlog.server.aistio.identity import TOKEN_HEADER, Identity

if TYPE_CHECKING:
    from aiohttp import ClientSession

logger = logging.getLogger("turnlog.server")


@dataclass(frozen=True)
class Aistio:
    """An Aistio control plane. Give it to `create_app(agent, aistio=)`.

    Attributes:
        url: The control plane's HTTP address.
        token: Its internal token. Whoever has it can read and abort every user's sessions.
        base_url: The address at which the control plane reaches this process.
        grpc: Its gRPC address, as `host:port`. With this, events are reported.
        tls: Whether the gRPC connection uses TLS.
        acks: Whether it acknowledges reports. An early one does not, and may then lose some.
        namespace: The agent's namespace there, as `tenant` is its tenant.
        instance: This process's name there. By default the host's name and the process id.
        heartbeat_seconds: The time between heartbeats.

    Raises:
        InvalidInput: An address is not an HTTP URL, or the token is empty.
        MissingExtra: `grpc` is given, and the extra `aistio` is not installed.
    """

    url: str
    _: KW_ONLY
    token: str = field(repr=False)
    base_url: str
    grpc: str | None = None
    tls: bool = False
    acks: bool = True
    namespace: str = "default"
    tenant: str = "default"
    instance: str | None = None
    heartbeat_seconds: float = 15.0

    def __post_init__(self) -> None:
        for name, value in ("url", self.url), ("base_url", self.base_url):
            if not (isinstance(value, str) and re.match(r"https?://[^/\s]", value)):
                raise InvalidInput(f"Aistio's {name} must be an http(s) URL, not {value!r:.80}.")
        if not (isinstance(self.token, str) and re.fullmatch(r"[!-~]+", self.token)):
            raise InvalidInput("Aistio's token is visible ASCII characters, with no spaces.")
        if not self.heartbeat_seconds > 0:
            raise InvalidInput(
                f"heartbeat_seconds must be above 0, not {self.heartbeat_seconds!r}."
            )
        if self.grpc:
            import_module("turnlog.server.aistio.stream")  # a missing extra is told of now

    async def attend(self, agent: Agent[Any, Any]) -> None:
        """Register, send heartbeats and report, until cancelled. No failure reaches a turn.

        Args:
            agent: The agent to report on.
        """
        instance = self.instance or f"{socket.gethostname()}-{os.getpid()}"
        who = Identity(agent.name, instance, self.namespace, self.tenant, self.token)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._stay_registered(who))
            if self.grpc:
                group.create_task(self._stay_connected(agent, who, self.grpc))

    async def _stay_registered(self, who: Identity) -> None:
        import aiohttp

        limit, is_known = aiohttp.ClientTimeout(total=10), False
        async with aiohttp.ClientSession(headers={TOKEN_HEADER: who.token}, timeout=limit) as http:
            while True:
                try:
                    is_known = is_known and await self._beat(http, who)
                    is_known = is_known or await self._register(http, who)
                except (aiohttp.ClientError, OSError) as error:
                    logger.warning("Aistio cannot be reached: %s", type(error).__name__)
                await asyncio.sleep(self.heartbeat_seconds)

    async def _beat(self, http: "ClientSession", who: Identity) -> bool:
        return await self._post(http, f"{quote(who.instance, safe='')}/heartbeat", {}) != 404

    async def _register(self, http: "ClientSession", who: Identity) -> bool:
        body = {
            "agentName": who.agent,
            "instanceId": who.instance,
            "namespace": who.namespace,
            "tenant": who.tenant,
            "baseUrl": self.base_url.rstrip("/"),
            "runtime": identity.RUNTIME,
            "framework": identity.FRAMEWORK,
            "contractLevel": identity.CONTRACT_LEVEL,
            "capabilities": identity.CAPABILITIES,
        }
        return await self._post(http, "register", body) < 300

    async def _post(self, http: "ClientSession", path: str, body: object) -> int:
        url = f"{self.url.rstrip('/')}/api/v1/dataplanes/{path}"
        async with http.post(url, json=body, allow_redirects=False) as response:
            if response.status >= 300:
                logger.warning("Aistio answered %s with HTTP %d.", path, response.status)
            return response.status

    async def _stay_connected(self, agent: Agent[Any, Any], who: Identity, target: str) -> None:
        from turnlog.server.aistio.stream import Stream

        failures = 0
        while True:
            stream = Stream(agent, who, acks=self.acks)
            try:
                await stream.run(target, tls=self.tls, heartbeat_seconds=self.heartbeat_seconds)
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                logger.warning(
                    "The stream to Aistio failed, and its events will be sent later: %r", cause
                )
            failures = 1 if stream.has_delivered else failures + 1
            await asyncio.sleep(pause(failures, 0.25, 30))
