"""The probes of an orchestrator. They need no credentials, and say nothing of any session."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnlog import Key, StoreError
from turnlog.server.errors import HTTPError, Json, http_error_of
from turnlog.server.service import Service

PATIENCE_SECONDS = 2.0

_ANY_LOG = Key("turnlog", "readyz")


class Health:
    """`/healthz` says that the process serves, and `/readyz` that it can take a turn."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._probe: asyncio.Task[HTTPError | None] | None = None

    def routes(self) -> list[Route]:
        return [Route("/healthz", self._alive), Route("/readyz", self.ready)]

    async def _alive(self, request: Request) -> Response:
        return Json({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        if self._service.closing.is_set():
            return HTTPError(503, "shutting_down", "The server is shutting down.").response()
        if self._probe is None or self._probe.done():  # so that a flood costs the store one read
            self._probe = asyncio.create_task(self._ask_store())
        failure = await asyncio.shield(self._probe)
        return failure.response() if failure else Json({"status": "ok"})

    async def _ask_store(self) -> HTTPError | None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._service.agent.store.read(_ANY_LOG, 0, 0)
        except TimeoutError:
            return http_error_of(StoreError(f"No answer within {PATIENCE_SECONDS:g} s."))
        except StoreError as error:
            return http_error_of(error)
        return None
