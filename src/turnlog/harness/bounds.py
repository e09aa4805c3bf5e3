"""How many tokens a request's input, or any text, can have at most, known without a tokenizer."""

import asyncio
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import msgspec

from turnlog import (
    Context,
    LoggedRequest,
    Media,
    Message,
    Request,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    result_text,
)
from turnlog.harness.capping import settings_of
from turnlog.harness.quoting import most_added
from turnlog.harness.tokens import (
    attached_text,
    byte_length,
    message_tokens,
    preamble_tokens,
    tokenizer_of,
    tool_text,
)

logger = logging.getLogger("turnlog")

TEMPLATE_TOKENS = 100  # that a provider puts around a prompt
TOOL_TEMPLATE_TOKENS = 1000  # with which it teaches the use of tools
MARKS_TOKENS = 50  # around a block or a tool: a role, a call's id, a file's name
IMAGE_TOKENS = 50_000  # providers scale a larger one down
WINDOW_TOKENS = 2_000_000  # for a model whose context window is not known
SHORT_PROMPT = 1000  # a shorter one's count gets the margin of this one's

# The fields with which a provider adds input of its own: by its tools, or from what it has stored.
_OWN_TOOLS = (
    *("tools", "mcp_servers", "plugins", "web_search_options", "enable_search", "data_sources"),
    *("search_parameters", "enable_code_interpreter"),
)
_STORED_INPUT = ("previous_response_id", "conversation", "prompt", "cachedContent")
# Those with which it leaves some of the messages out, and so out of its count.
_SHORTENS_INPUT = (
    *("context_management", "truncation", "transforms", "plugins", "truncate_prompt_tokens"),
)

_UNKNOWN = Message("user", ())  # stands for what a middleware wrote, and is like no real message


class _Counted(NamedTuple):
    """An earlier request, with its provider's count and our estimate for its messages."""

    model: str = ""
    preamble: tuple[str, ...] = ()
    messages: Sequence[Message] = ()
    tokens: int = 0
    is_whole: bool = True
    usual: int = 0
    media: frozenset[str] = frozenset()


class InputSize:
    """Of a request that goes on from its session's last one, only what is new is looked at.

    Attributes:
        most: An upper bound, which `measure` may lower.
        usual: An estimate for ordinary prose.
        counted: The provider's count of it or of its start, or 0.
        has_own_tools: Whether its provider may run tools, which add input and fees.
        media: The kinds of its attachments, such as `"audio"`. Their size says nothing of other
            requests.
        is_open_ended: Its provider may add input, of any kind.
        is_measured: Nothing more can be learnt of it.
        is_exact: The provider has counted all of it.
    """

    most: int
    is_exact = False

    def __init__(self, ctx: Context, request: Request) -> None:
        self._ctx, self._request = ctx, request
        self._memo_key = InputSize, request.model.id, request.purpose
        settings = settings_of(request)
        self._extra, self._measuring = settings.extra, asyncio.Lock()
        self._preamble, self._messages = _preamble(request, self._extra), list(request.messages)
        searches = request.model.billing(settings).searches
        self.has_own_tools = searches or _has_any(self._extra, _OWN_TOOLS)
        self.is_open_ended = self.has_own_tools or _has_any(self._extra, _STORED_INPUT)
        self.is_measured = self.is_open_ended
        self._go_on_from(request.memo.get(self._memo_key, _Counted()))

    def is_like(self, other: "InputSize") -> bool:
        """Whether the two are of one prompt, for one model."""
        mine = self._memo_key, self._preamble, self._messages
        return mine == (other._memo_key, other._preamble, other._messages)

    def remember(self, tokens: int) -> None:
        """Keep the count that its reply gave, for the next request."""
        request, is_whole = self._request, not _has_any(self._extra, _SHORTENS_INPUT)
        request.memo[self._memo_key] = _Counted(
            request.model.id,
            self._preamble,
            self._messages,
            tokens,
            is_whole,
            self._usual,
            self.media,
        )

    async def measure(self) -> None:
        """Ask the model for a count, or else look for those of the session's earlier requests."""
        async with self._measuring:  # each of a request's budgets asks
            if not self.is_measured:
                await self._measure()
                self.is_measured = True

    async def _measure(self) -> None:
        request = self._request
        try:
            tokens = await request.model.count_tokens(request)
        except Exception:
            logger.exception("%s failed to count tokens.", request.model.id)
            tokens = None
        if tokens:
            margin = math.ceil(request.model.count_margin * max(tokens, SHORT_PROMPT))
            extra = (
                byte_length(str(self._extra)) if self._extra else 0
            )  # a count may leave these out
            self.most = max(tokens, min(self.most, tokens + margin + extra))
            self.counted, self.is_exact = tokens, True
        elif not self._is_up_to_date:
            kept = [each for each in request.memo.values() if isinstance(each, _Counted)]
            for earlier in *kept, await _last_logged(self._ctx, request):
                self._lower_by(earlier)

    def _go_on_from(self, earlier: _Counted) -> None:
        messages = self._messages
        goes_on = earlier.tokens and earlier.messages == messages[: len(earlier.messages)]
        start = earlier if goes_on else _Counted()
        new = messages[len(start.messages) :]
        self.most, self.counted = self._most_after(start, len(start.messages)), start.tokens
        if not goes_on and earlier.tokens and earlier.is_whole:
            self.most = min(self.most, self._most_after(earlier, _shared(earlier, messages)))
        self._is_up_to_date = bool(goes_on) and sum(m.role == "assistant" for m in new) <= 1
        self._usual = start.usual + sum(map(message_tokens, new))
        self.usual = 1 + preamble_tokens(self._request) + self._usual
        self.media = start.media | _kinds(_parts(new))

    def _lower_by(self, earlier: _Counted) -> None:
        """Use the count of any request, as far as this one begins like it or quotes it."""
        model, messages = self._request.model.id, self._messages
        if not 0 < earlier.tokens < self.most or tokenizer_of(earlier.model) != tokenizer_of(model):
            return
        shared = _shared(earlier, messages)
        if earlier.model == model and (earlier.is_whole or shared == len(earlier.messages)):
            self.most = min(self.most, self._most_after(earlier, shared))
        if earlier.is_whole:
            unlike = earlier._replace(preamble=(), messages=())
            self.most = min(self.most, self._most_after(unlike, 0, earlier.messages))

    def _most_after(self, earlier: _Counted, shared: int, quotable: Sequence[Message] = ()) -> int:
        """A bound, given the count of a request that had the first `shared` messages too."""
        request, messages = self._request, self._messages
        # The messages that follow a reply decide whether its thoughts go back to the model.
        last_turn = _last_turn(messages[:shared]) if shared < len(earlier.messages) else []
        new = [*map(_thoughts, last_turn), *messages[shared:]]
        parts = list(_parts(new))
        media = [part for part in parts if isinstance(part, Media)]
        texts = [part for part in parts if isinstance(part, str)]
        most = earlier.tokens + MARKS_TOKENS * len(media)
        if earlier.preamble == self._preamble:
            most += _hidden([*last_turn, *messages[shared:]])
        else:  # it decides that too
            texts += filter(None, self._preamble)
            most += _hidden(messages) + (TOOL_TEMPLATE_TOKENS if request.tools else TEMPLATE_TOKENS)
        most += MARKS_TOKENS * len(texts)
        most += most_added(texts, quotable) if quotable else sum(map(byte_length, texts))
        if not (media or self.is_open_ended):
            return most
        # A listed window may be out of date, so it never overrules the length of the text.
        window = max(request.model.context_window or WINDOW_TOKENS, most)
        is_bounded = _kinds(media) == {"image"} and not self.is_open_ended
        return min(most + IMAGE_TOKENS * len(media), window) if is_bounded else window


async def _last_logged(ctx: Context, request: Request) -> _Counted:
    """The session's latest step, with those of its messages that the log has as they were sent."""
    last = await ctx.last_request() if request.purpose in ("step", "summary") else None
    if not last:
        return _Counted()
    unknown, extra = {*last.changed, *last.added}, last.settings.extra
    messages = [_UNKNOWN if n in unknown else each for n, each in enumerate(last.messages)]
    is_whole = not _has_any(extra, _SHORTENS_INPUT)
    return _Counted(last.model, _preamble(last, extra), messages, last.usage.input_tokens, is_whole)


def _shared(earlier: _Counted, messages: Sequence[Message]) -> int:
    """How many messages the two begin with alike."""
    return sum(takewhile(bool, map(eq, earlier.messages, messages)))


def _last_turn(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role != "user", reversed(messages)))


def _thoughts(message: Message) -> Message:
    return message.replace(content=tuple(b for b in message.content if isinstance(b, Thinking)))


def _preamble(request: Request | LoggedRequest, extra: dict[str, Any]) -> tuple[str, ...]:
    return request.system, str(extra or ""), *map(tool_text, request.tools)


def _has_any(fields: dict[str, Any], names: tuple[str, ...]) -> bool:
    inner = fields.get("toolConfig")  # where Bedrock has its tools
    return any(fields.get(name) not in (None, False, []) for name in names) or (
        isinstance(inner, dict) and _has_any(inner, names)
    )


def _parts(messages: Sequence[Message]) -> Iterator[str | Media]:
    for block in (block for message in messages for block in message.content):
        match block:
            case Text() | Thinking():
                yield block.text
            case ToolCall():
                yield block.name + block.arguments
            case ToolResult():
                yield result_text(block)
                yield from (attached_text(media) or media for media in block.media)
            case Media():
                yield attached_text(block) or block


def _kinds(parts: Iterable[str | Media]) -> frozenset[str]:
    return frozenset(part.mime_type.partition("/")[0] for part in parts if isinstance(part, Media))


def _hidden(messages: Sequence[Message]) -> int:
    """The bytes that only the provider can read, such as encrypted reasoning."""
    blocks = (block for message in messages for block in message.content)
    hidden = filter(None, (getattr(block, "opaque", None) for block in blocks))
    return sum(map(len, map(msgspec.json.encode, hidden)))


def most_written(reply: Message) -> int:
    """The most tokens in which a model can have written this."""
    parts = _parts([reply])
    return sum(byte_length(part) if isinstance(part, str) else IMAGE_TOKENS for part in parts)
