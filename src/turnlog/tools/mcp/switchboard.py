"""A server's open calls, and which of them a question is for. It lives on the connections' loop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import mcp_types
from mcp.client.context import ClientRequestContext

from turnlog.session.messages import new_id
from turnlog.tools.mcp.elicitation import OPEN_SECONDS, Asked, Form, Outcome
from turnlog.tools.signals import OutcomeUnknown

SORTING_SECONDS = 10.0  # for the other calls to end, so that the one that asks is left


class OpenCall:
    """A request that may be interrupted by a question.

    Attributes:
        answer: Set while the server waits for one.
    """

    def __init__(self, request: Callable[[], Coroutine[Any, Any, Outcome]]) -> None:
        self.id, loop = new_id("request"), asyncio.get_running_loop()
        current_call.set(self)
        self.task = loop.create_task(request())
        self.question: asyncio.Future[Form] = loop.create_future()
        self.answer: asyncio.Future[mcp_types.ElicitResult] | None = None


current_call: ContextVar[OpenCall | None] = ContextVar("current_call", default=None)


class Switchboard:
    """Keeps a call open while its question waits.

    Attributes:
        heard_on: By a question's id, the call on whose HTTP stream it came.
    """

    def __init__(self) -> None:
        self.heard_on: dict[mcp_types.RequestId, OpenCall] = {}
        self._running: set[OpenCall] = set()
        self._waiting: dict[str, tuple[OpenCall, asyncio.TimerHandle]] = {}

    async def call(self, request: Callable[[], Coroutine[Any, Any, Outcome]]) -> Outcome:
        """Make a request, and return its outcome or its first question."""
        return await self._next(OpenCall(request))

    async def answer(self, id: str, answer: mcp_types.ElicitResult) -> Outcome:
        """Answer a call's question, and return its outcome or its next question."""
        if id not in self._waiting:
            raise OutcomeUnknown("the connection on which its server had asked a question is gone")
        call, expiry = self._waiting.pop(id)
        expiry.cancel()
        if call.answer and not call.answer.done():
            call.answer.set_result(answer)
        call.question, call.answer = asyncio.get_running_loop().create_future(), None
        return await self._next(call)

    def hang_up(self, *ids: str) -> None:
        """Cancel these calls that wait for an answer, or else all that do."""
        for id in ids or list(self._waiting):
            call, expiry = self._waiting.pop(id)
            expiry.cancel()
            _abandon(call)

    async def on_question(
        self, context: ClientRequestContext, params: mcp_types.ElicitRequestParams
    ) -> mcp_types.ElicitResult | mcp_types.ErrorData:
        """The SDK's callback. A question that might be another user's is refused."""
        call = self.heard_on.pop(context.request_id, None) or await self._only_candidate()
        if call not in self._running or call is None or call.question.done():
            why = "The client cannot tell which of its calls this question is for."
            return mcp_types.ErrorData(code=mcp_types.INVALID_REQUEST, message=why)
        call.question.set_result(Form.of(params))
        call.answer = asyncio.get_running_loop().create_future()
        return await call.answer

    async def _only_candidate(self) -> OpenCall | None:
        """Nothing in a question names its call, but the call that asks cannot end meanwhile."""
        calls = set(self._running)
        with suppress(TimeoutError):
            async with asyncio.timeout(SORTING_SECONDS):
                while len(left := [call for call in calls if not call.task.done()]) > 1:
                    await asyncio.wait([c.task for c in left], return_when=asyncio.FIRST_COMPLETED)
                return left[0] if left and not any(c.task.cancelled() for c in calls) else None
        return None

    async def _next(self, call: OpenCall) -> Outcome:
        self._running.add(call)
        try:
            either: list[asyncio.Future[Any]] = [call.task, call.question]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            _abandon(call)
            raise
        finally:
            self._running.discard(call)
        if call.task.done():
            return call.task.result()
        expiry = asyncio.get_running_loop().call_later(OPEN_SECONDS, self.hang_up, call.id)
        self._waiting[call.id] = call, expiry
        return Asked({"": call.question.result()}, open_request=call.id)


def _abandon(call: OpenCall) -> None:
    call.task.cancel()
    call.task.add_done_callback(lambda task: task.cancelled() or task.exception())
    if call.answer and not call.answer.done():
        call.answer.set_result(mcp_types.ElicitResult(action="cancel"))
