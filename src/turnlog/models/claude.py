"""What each generation of Claude accepts, whichever protocol it is reached by."""

import re
import zlib
from abc import abstractmethod
from functools import cached_property
from typing import Any, TypeVar

from turnlog.models.hosts import THINKING_BUDGETS, Host
from turnlog.models.protocol import Billing, Deltas, Request, Settings
from turnlog.models.reader import Part, Reader
from turnlog.models.remote import RemoteModel
from turnlog.models.transcript import Item, Transcript
from turnlog.session.messages import Message, Thinking
from turnlog.session.text import to_json

DEFAULT_MAX_TOKENS = 16384

_MIN_BUDGET = 1024
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")


class SignedTranscript(Transcript):
    """Newer models refuse a thinking block if anything before it has changed. So each block is
    stored with a checksum of the request that led to it, and goes back only after the same bytes.

    Attributes:
        preamble: A checksum of the system prompt and tools, or `None` if the model does not bind.
        has_thoughts: What is encoded depends on `preamble`.
        called: The names of the tools that were called.
        began_thinking: Whether the reply in progress began with thinking, if there is one.
    """

    parts_key = "content"

    def __init__(self, model_id: str, host: Host) -> None:
        super().__init__(model_id, host)
        self.preamble: int | None = None
        self.has_thoughts = False
        self.called: dict[str, None] = {}
        self.began_thinking: bool | None = None
        self._checksum = self._summed = 0

    def binding(self) -> str | None:
        """Identifies all that a reply at this point follows."""
        if self.preamble is None:
            return None
        self.settle()
        self._checksum = zlib.crc32(self.encoded[self._summed :], self._checksum)
        self._summed = len(self.encoded)
        return f"{self.preamble:08x}{zlib.crc32(self.ending(), self._checksum):08x}"

    def before(self, message: Message) -> None:
        if message.role == "user":
            self.began_thinking = None

    def returns_thoughts(self, message: Message) -> bool:
        """Whether the thinking in one of the model's own replies can go back: all of it or none."""
        seals = [block.opaque for block in message.content if type(block) is Thinking]
        if not seals:
            return False
        self.has_thoughts, binding = True, self.binding()
        return all(seal and seal.get("binding", binding) == binding for seal in seals)


E = TypeVar("E")
S = TypeVar("S", bound=SignedTranscript)


class SignedReader(Reader[E]):
    """Reads a reply in numbered blocks, and marks its thinking with the transcript's `binding`."""

    def __init__(self, model_id: str, request: Request, deltas: Deltas, binding: str | None):
        super().__init__(model_id, request.tools, deltas)
        self._binding = binding
        self._blocks: dict[int, Part] = {}

    def complete(self) -> None:
        for part in self.parts:
            if part.kind == "thinking" and part.opaque and self._binding:
                part.opaque["binding"] = self._binding


class SigningModel(RemoteModel[S]):
    """A model whose thinking may be bound to its system prompt and tools."""

    def billing(self, settings: Settings) -> Billing:
        """Say what a `Budget` must allow for. Claude's replies always have a limit.

        Args:
            settings: Those of the request.

        Returns:
            What the provider may bill besides the input and `max_tokens`.
        """
        billing, host = super().billing(settings), self._host
        if not self._claude:
            return billing
        fields = self._claude.fields(
            host.allowed(self.settings | settings), self._new_transcript(host)
        )
        return billing.replace(longest_reply=fields["max_tokens"])

    @cached_property
    @abstractmethod
    def _claude(self) -> "Claude | None":
        """The rules for the model, if it follows Claude's."""

    @abstractmethod
    def _bound_tools(self, request: Request, host: Host) -> list[Any] | None:
        """The tools as they are sent, or `None` if the model does not bind."""

    def _transcript(self, request: Request, host: Host, kept: S | None) -> S:
        tools = self._bound_tools(request, host)
        preamble = None if tools is None else zlib.crc32(to_json([request.system, tools]))
        stale = kept and kept.has_thoughts and kept.preamble != preamble
        transcript = super()._transcript(request, host, None if stale else kept)
        transcript.preamble = preamble
        return transcript


class Claude:
    """The rules for one model.

    Attributes:
        version: Such as 4.5 for `claude-haiku-4-5`, or `None` for a name that does not tell.
        binds: Its thinking is bound to all that came before.
    """

    def __init__(self, name: str) -> None:
        found = _VERSION.search(name)
        self.version = float(f"{found[1]}.{found[2] or 0}") if found else None
        # An unknown name may be a gateway's alias for a model that binds.
        self.binds = self.version >= 5.1 if self.version else "deepseek" not in name

    def fields(self, settings: Settings, transcript: SignedTranscript) -> Item:
        """`max_tokens`, `temperature`, and the fields for thinking."""
        version = self.version or 0
        limit = settings.max_tokens or (4096 if 0 < version < 3.7 else DEFAULT_MAX_TOKENS)
        fields: Item = {"max_tokens": limit} | self._thinking(settings, limit, transcript)
        adaptive = fields.get("thinking", {}).get("type") == "adaptive"
        if settings.max_tokens is None and (adaptive or version >= 5):
            # Adaptive thinking has no budget of its own, and is on by default from version 5.
            most = 128000 if settings.thinking == "high" else 64000
            fields["max_tokens"] = most if version else 32000
        if not _thinks(fields) and version < 4.7:
            fields["temperature"] = settings.temperature
        return fields

    def can_force(self, fields: Item) -> bool:
        """Whether a call can be forced in a request with these fields."""
        return not _thinks(fields) and (self.version or 0) < 5.1

    def _thinking(self, settings: Settings, limit: int, transcript: SignedTranscript) -> Item:
        effort, version = settings.thinking, self.version
        if effort is None:
            return {}
        if effort == "off":  # from version 5 on, not every model can stop thinking
            lowest = {"output_config": {"effort": "low"}}
            return lowest if version and version >= 5 else {"thinking": {"type": "disabled"}}
        if version is None or version >= 4.6:
            thinking = {"type": "adaptive", "display": "summarized"}
            return {"thinking": thinking, "output_config": {"effort": effort}}
        # With a budget, thinking cannot begin in the middle of a reply, such as another model's.
        if version < 3.7 or limit <= _MIN_BUDGET or transcript.began_thinking is False:
            return {}
        budget = THINKING_BUDGETS[effort]
        if settings.max_tokens is None:
            limit = min(limit + budget, 64000 if version >= 4.5 else 32000)
        else:
            budget = max(min(budget, limit // 2), _MIN_BUDGET)
        return {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": limit}


def _thinks(fields: Item) -> bool:
    return fields.get("thinking", {}).get("type") in ("enabled", "adaptive")
