"""What a request has cost: what its provider reports, or else the most that it can have billed."""

import math
import time
from contextlib import suppress
from typing import Any, cast

from turnlog import Message, ModelError, Reply, Request, StoreError, Usage
from turnlog.harness.bounds import most_written
from turnlog.harness.capping import own_limit
from turnlog.harness.quote import Quote, exceeds
from turnlog.harness.tokens import CHARACTERS_PER_TOKEN, byte_length

PAUSE_SECONDS = 0.5  # a shorter gap within a reply is the network's, and hides no reasoning


class Meter:
    """Makes one request, and watches it.

    Attributes:
        is_running: The request has been sent, and its provider has not turned it down.
        overrun: If it cost more than its quote allows for, all that it cost beyond the estimate for
            its input, and otherwise 0. It is `None` if it says nothing of the next request.
        reply_tokens: The length of its whole reply, if that was reported.
    """

    is_running = False
    overrun: float | None = None
    reply_tokens: int | None = None

    def __init__(self, quote: Quote) -> None:
        self._quote, self._heard, self._max_tokens = quote, _Heard(), quote.limit
        self._usage, self._is_final = Usage(), False

    async def generate(self, request: Request, deltas: Any) -> Reply:
        """Ask the model."""
        self.is_running, self._max_tokens = True, own_limit(request)
        self._heard.listen(deltas)
        try:
            reply = await request.model.generate(request, cast(Any, self._heard))
        except BaseException as error:
            usage = getattr(error, "usage", None)
            self._usage = usage or Usage()
            if isinstance(error, ModelError):
                self.is_running = bool(usage or self._heard.tokens)
                is_cut_off = self._heard.tokens or error.kind == "unavailable"
                self._is_final = bool(self._usage.total_tokens) and not is_cut_off
            raise
        finally:
            self._heard.stop()
        self._quote.size.remember(reply.usage.input_tokens)
        self.count(reply)
        return reply

    def count(self, reply: Reply) -> None:
        """Take note of the whole reply."""
        quote, self.is_running = self._quote, True
        self._usage, self._is_final = reply.usage, bool(reply.usage.total_tokens)
        if not self._is_final:
            self._heard.tokens = most_written(Message("assistant", reply.content))
        elif not quote.size.media:
            cost, self.reply_tokens = quote.price(reply.usage), reply.usage.output_tokens
            allowed = min(self.reply_tokens, quote.most_output(self._max_tokens))
            is_over = exceeds(cost, quote.most_input + allowed * quote.per_token)
            self.overrun = cost - quote.usual_input if is_over else 0.0

    async def cost(self) -> float:
        """In dollars, once it is over. An input that was not reported is counted if it can be."""
        if not self.is_running:
            return 0.0
        if self._is_final:
            return self._quote.price(self._usage)
        if not self._usage.input_tokens:
            with suppress(StoreError):
                await self._quote.measure()
        return self.most()

    def most(self, seconds: float = 0.0, cap: int | None = None) -> float:
        """The most that it can have cost so many seconds from now, if its reply has this cap."""
        quote, usage, size = self._quote, self._usage, self._quote.size
        longest = quote.most_output(self._max_tokens or cap)
        output = max(min(self._output(seconds), longest), usage.output_tokens)
        if usage.input_tokens and not size.has_own_tools:  # which go on adding input
            uncounted = output - usage.output_tokens
            return quote.price(usage) + uncounted * quote.per_token_after(usage.input_tokens)
        if quote.billing.is_scripted and not size.media:
            return quote.price(Usage(max(size.counted, size.usual), output))
        return quote.most_input + output * quote.per_token

    def _output(self, seconds: float) -> int:
        """What it has streamed, and what it has had the time to write unseen."""
        billing, heard = self._quote.billing, self._heard
        if billing.is_scripted:
            return math.ceil(heard.tokens / CHARACTERS_PER_TOKEN)
        seconds += heard.silence if billing.hides_reasoning else 0.0
        return heard.tokens + math.ceil(seconds * billing.tokens_per_second)


class _Heard:
    """Passes a reply's pieces on.

    Attributes:
        tokens: The most that they can have had.
    """

    tokens = 0
    _silence = 0.0
    _silent_since: float | None = None
    _has_spoken = False

    @property
    def silence(self) -> float:
        """The seconds in which it said nothing, and so may have been reasoning."""
        since = self._silent_since
        return self._silence + (0.0 if since is None else time.monotonic() - since)

    def listen(self, deltas: Any) -> None:
        self._deltas, self._silent_since = deltas, time.monotonic()

    def stop(self) -> None:
        self._silence, self._silent_since = self.silence, None

    def thinking(self, piece: str) -> None:
        self.tokens += byte_length(piece)  # it may be a summary, so the silence goes on
        self._deltas.thinking(piece)

    def text(self, piece: str) -> None:
        self._said(piece)
        self._deltas.text(piece)

    def call(self, name: str) -> Any:
        self._said(name)
        return self._deltas.call(name)

    def args(self, call_id: str, piece: str) -> None:
        self._said(piece)
        self._deltas.args(call_id, piece)

    def _said(self, piece: str) -> None:
        self.tokens += byte_length(piece)
        if (silence := self.silence) - self._silence > PAUSE_SECONDS or not self._has_spoken:
            self._silence = silence
        self._silent_since, self._has_spoken = time.monotonic(), True
