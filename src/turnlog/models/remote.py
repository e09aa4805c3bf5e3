"""A model behind HTTP: all that the four wire protocols have in common."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import msgspec

from turnlog.errors import InvalidInput
from turnlog.models.endpoint import Access, check_base_url
from turnlog.models.hosts import find_host, host_at
from turnlog.models.protocol import Deltas, Model, Reply, Request, Retry, Settings, ToolSpec
from turnlog.models.reader import Reader
from turnlog.models.transcript import Item, Transcript
from turnlog.session.messages import Media, Message
from turnlog.session.text import to_json

if TYPE_CHECKING:
    from turnlog.models.transport import Transport

T = TypeVar("T", bound=Transcript)

_NO_SETTINGS = Settings()


class RemoteModel(Model, Generic[T]):
    """A model that is reached over HTTP. Nothing connects, and no key is read, until first use.

    Args:
        name: The provider's name for the model.
        base_url: As in the vendor's own SDK. By default it comes from the provider's variable.
        api_key: By default the provider's variable, which is sent only to the provider's own host.
        provider: A name from the table of hosts. By default it is told from `base_url`.
        settings: Defaults, which an agent's and a run's settings override.
        headers: More HTTP headers.
        timeout: Seconds that the provider may stay silent, before its reply or within it.
        max_concurrency: How many requests one event loop has in flight. The rest wait.
    """

    _protocol: ClassVar[str]
    _messages_key: ClassVar[str] = "messages"
    _protocol_headers: ClassVar[dict[str, str]] = {}
    _transcript_type: type[T]

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        provider: str | None = None,
        settings: Settings = _NO_SETTINGS,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        max_concurrency: int = 512,
        retry: Retry = Model.retry,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InvalidInput(f"A model's name is text, such as 'gpt-5', not {name!r}.")
        for option, number in ("timeout", timeout), ("max_concurrency", max_concurrency):
            if not (isinstance(number, int | float) and number > 0):
                raise InvalidInput(f"{option} must be above 0, not {number!r}.")
        for option, given, kind in ("settings", settings, Settings), ("retry", retry, Retry):
            if not isinstance(given, kind):
                raise InvalidInput(f"{option} is a {kind.__name__}(...), not {given!r:.80}.")
        base_url = str(base_url).strip() if base_url else None
        if base_url:
            check_base_url(base_url)
        host = find_host(provider) if provider else host_at(base_url, self._protocol)
        if host.protocol != self._protocol:
            raise InvalidInput(f"{provider!r} is reached with {host.protocol}. Use that class.")
        self.name = name
        self.id = f"{host.name}:{name}"
        self.settings = settings
        self.retry = retry
        self._host = host
        self._access = Access(
            host, base_url, api_key, {**self._protocol_headers, **(headers or {})}
        )
        self._address: tuple[str, int] | None = None
        self._timeout = timeout
        self._max_concurrency = max_concurrency

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    @property
    def address(self) -> tuple[str, int] | None:
        """The host and port that requests go to, if a base URL is set."""
        self._address = self._address or self._access.address(self.name)
        return self._address

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        """Make one request, with no retry."""
        if self.settings is not _NO_SETTINGS:
            request = request.replace(settings=self.settings | request.settings)
        key = (self.id, request.purpose)
        transcript = request.memo.pop(key, None)  # out of the memo while it may be half changed
        transcript = self._transcript(request, transcript)
        transcript.catch_up(request.messages)
        request.memo[key] = transcript
        reader = self._reader(request, transcript, deltas)
        await self._transport.stream(self._body(request, transcript), reader)
        return reader.reply()

    def check(self, messages: Sequence[Message]) -> None:
        """Refuse media that this protocol or host has no way to take."""
        for block in [b for m in messages if m.role == "user" for b in m.content]:
            if type(block) is Media and not self._new_transcript().attachment(block):
                form = "as data" if block.data else "by that URL" if block.url else "that is empty"
                raise InvalidInput(
                    f"{self.id} cannot be sent {block.mime_type} {form}. "
                    "Send it in another form, or use a model that takes it."
                )

    async def aclose(self) -> None:
        """Close connections. The model may be used again afterwards."""
        if "_transport" in vars(self):
            await self._transport.aclose()

    @abstractmethod
    def _path(self) -> str:
        """Where requests go, under the base URL."""

    @abstractmethod
    def _fields(self, request: Request, transcript: T) -> Item:
        """The body of a request, but for its messages. A field that is `None` is left out."""

    @abstractmethod
    def _reader(self, request: Request, transcript: T, deltas: Deltas) -> Reader[Any]:
        """A reader for the reply."""

    def _opening(self, request: Request) -> bytes:
        """An item that goes before the messages, with its comma."""
        return b""

    def _transcript(self, request: Request, kept: T | None) -> T:
        return kept if kept and kept.leads_to(request.messages) else self._new_transcript()

    def _new_transcript(self) -> T:
        return self._transcript_type(self.id, self._host)

    def _body(self, request: Request, transcript: T) -> bytes:
        fields = to_json(_merged(self._fields(request, transcript), request.settings.extra))
        start = f',"{self._messages_key}":['.encode() + self._opening(request)
        ending = transcript.ending()
        # With no ending, the last comma has to go; a view of the rest saves a copy.
        with memoryview(transcript.encoded)[: None if ending else -1] as encoded:
            return b"".join([fields[:-1], start, encoded, ending, b"]}"])

    @cached_property
    def _transport(self) -> "Transport":
        from turnlog.models.transport import Transport

        access, name, path = self._access, self.name, self._path()
        return Transport(
            self.id,
            lambda: access.locate(name, path),
            timeout=self._timeout,
            max_concurrency=self._max_concurrency,
            max_hint=self.retry.max_hint,
        )


def encoded_once(declare: Callable[[ToolSpec], Item]) -> Callable[[ToolSpec], msgspec.Raw]:
    """Decorate a function that declares a tool, so that it gives JSON and remembers it."""
    return lru_cache(maxsize=2048)(lambda tool: msgspec.Raw(to_json(declare(tool))))


def _merged(fields: Item, extra: Item) -> Item:
    """Objects are merged, `tools` are added to ours, and `None` takes a field out."""
    merged = fields | extra
    for key in extra.keys() & fields.keys():
        ours, theirs = fields[key], extra[key]
        if isinstance(ours, dict) and isinstance(theirs, dict):
            if theirs.get("type", ours.get("type")) == ours.get("type"):
                merged[key] = _merged(ours, theirs)
        elif key == "tools" and ours and theirs is not None:
            merged[key] = [*ours, *theirs]
    return {key: value for key, value in merged.items() if value is not None}
