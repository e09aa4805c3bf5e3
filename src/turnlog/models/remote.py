"""A model behind HTTP: all that the wire protocols have in common."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import msgspec

from turnlog.errors import InvalidInput, ModelError
from turnlog.models.counting import Counting
from turnlog.models.endpoint import Access, Endpoint, Key, check_base_url
from turnlog.models.families import for_model
from turnlog.models.hosts import Host, find_host, host_at
from turnlog.models.protocol import Billing, Deltas, Model, Reply, Request, Settings, ToolSpec
from turnlog.models.reader import Reader
from turnlog.models.refusals import Refusal, refusal_in
from turnlog.models.retry import Retry
from turnlog.models.transcript import Item, Transcript
from turnlog.session.messages import Media, Message
from turnlog.session.prices import Price
from turnlog.session.text import to_json

if TYPE_CHECKING:
    from turnlog.models.transport import Transport

T = TypeVar("T", bound=Transcript)

_NO_SETTINGS = Settings()

logger = logging.getLogger("turnlog.models")


class RemoteModel(Model, Generic[T]):
    """A model that is reached over HTTP. Nothing connects, and no key is read, until first use.

    Args:
        name: The provider's name for the model.
        base_url: As in the vendor's own SDK. By default it comes from the provider's variable.
        api_key: By default the provider's variable, which is sent only to the provider's own host.
            A function, plain or async, is called for each request.
        provider: A name from the table of hosts. By default it is told from `base_url`.
        settings: Defaults, which an agent's and a run's settings override.
        headers: More HTTP headers.
        timeout: Seconds that the provider may go without adding to its reply.
        max_concurrency: How many requests one event loop has in flight. The rest wait.
        retry: How often a failed request is tried, and with what pauses.
        price: In place of the listed one, or for a model that has none.

    Raises:
        InvalidInput: An option cannot be used.
    """

    _protocol: ClassVar[str]
    _messages_key: ClassVar[str] = "messages"
    _protocol_headers: ClassVar[dict[str, str]] = {}
    _transcript_type: type[T]
    _counter: "Transport | None" = None  # counts have their own address, and their own rate limit

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        api_key: Key | None = None,
        *,
        provider: str | None = None,
        settings: Settings = _NO_SETTINGS,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        max_concurrency: int = 512,
        retry: Retry = Model.retry,
        price: Price | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InvalidInput(f"A model's name must be text, such as 'gpt-6-luna', not {name!r}.")
        for option, number in ("timeout", timeout), ("max_concurrency", max_concurrency):
            if not (isinstance(number, int | float) and number > 0):
                raise InvalidInput(f"{option} must be above 0, not {number!r}.")
        for option, given, kind in ("settings", settings, Settings), ("retry", retry, Retry):
            if not isinstance(given, kind):
                raise InvalidInput(f"{option} must be a {kind.__name__}(...), not {given!r:.80}.")
        if not isinstance(price, Price | None):
            raise InvalidInput(f"price must be a turnlog.Price(...), not {price!r:.80}.")
        if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
            raise InvalidInput(f"api_key must be text or a function, not {type(api_key).__name__}.")
        base_url = str(base_url).strip() if base_url else None
        if base_url:
            check_base_url(base_url)
        host = find_host(provider) if provider else host_at(base_url, self._protocol)
        host = for_model(host, name)
        if host.protocol != self._protocol:
            raise InvalidInput(
                f"{host.name}:{name} is reached with {host.protocol}. Use that class."
            )
        self.name = name
        self.id = f"{host.name}:{name}"
        self.settings = settings
        self.retry = retry
        self.price = price
        self._warned: set[str] = set()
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
        """Make one request, with no retry.

        Args:
            request: What the model is sent.
            deltas: Told each piece of the reply as it arrives.

        Returns:
            The whole reply.

        Raises:
            ModelError: For anything short of a whole reply.
        """
        if self.settings is not _NO_SETTINGS:
            request = request.replace(settings=self.settings | request.settings)
        host = self._host
        refusals: list[tuple[Refusal, str | None, ModelError]] = []
        body, reader = self._prepare(request, host, deltas)
        while True:
            try:
                reply = await self._read(body, reader)
                break
            except ModelError as error:
                refusal = None if reader.parts else refusal_in(error)
                if refusal is None or any(refusal is earlier for earlier, _, _ in refusals):
                    raise
                level, refused = host.allowed(request.settings).thinking, body
                host = refusal.amend(host, level)
                body, reader = self._prepare(request, host, deltas)
                if body == refused:
                    raise
                refusals.append((refusal, level, error))
        for refusal, thinking, cause in refusals:  # only a reply proves that they were to blame
            self._host = refusal.amend(self._host, thinking)
            self._warn_once(refusal.remedy, f"From now on, {refusal.remedy}, because {cause}")
        return reply

    async def _read(self, body: bytes, reader: Reader[Any]) -> Reply:
        try:
            await self._transport.stream(body, reader)
            return reader.reply()
        except (ModelError, asyncio.CancelledError) as error:
            if (usage := reader.usage()).total_tokens or reader.parts or reader.is_cut_off:
                vars(error)["usage"] = usage  # the provider bills for it
            raise

    async def count_tokens(self, request: Request) -> int | None:
        """Have the provider count a request's input, where it does that for free.

        Args:
            request: What the model would be sent.

        Returns:
            The tokens, or `None` if the provider does not count, fails or takes over ten seconds.
        """
        if not (counting := self._counting()):
            return None
        request = request.replace(settings=self.settings | request.settings, memo={})
        body, _ = self._prepare(request, self._host, Deltas())
        if self._counter is None:
            self._counter = self._transport_to(counting.path, Accept="application/json")
        return await counting.ask(self._counter, body)

    def billing(self, settings: Settings) -> Billing:
        """Say what a `Budget` must allow for, by the tables of hosts and of families.

        Args:
            settings: Those of the request.

        Returns:
            What the provider may bill besides the input and `max_tokens`.
        """
        return self._host.billing(self.settings | settings)

    def check(self, messages: Sequence[Message]) -> None:
        """Refuse media that this protocol or host has no way to take.

        Args:
            messages: The new messages.

        Raises:
            InvalidInput: A message holds such media.
        """
        for block in [b for m in messages if m.role == "user" for b in m.content]:
            if type(block) is Media and not self._new_transcript(self._host).attachment(block):
                form = "as data" if block.data else "by that URL" if block.url else "that is empty"
                raise InvalidInput(
                    f"{self.id} cannot be sent {block.mime_type} {form}. "
                    "Send it in another form, or use a model that takes it."
                )

    async def aclose(self) -> None:
        """Close connections. The model may be used again afterwards."""
        if "_transport" in vars(self):
            await self._transport.aclose()
        if self._counter:
            await self._counter.aclose()

    @abstractmethod
    def _path(self) -> str:
        """Where requests go, under the base URL."""

    @abstractmethod
    def _fields(self, request: Request, transcript: T) -> Item:
        """The body of a request, but for its messages. A field that is `None` is left out."""

    @abstractmethod
    def _reader(self, request: Request, transcript: T, deltas: Deltas) -> Reader[Any]:
        """A reader for the reply."""

    @cached_property
    def _host(self) -> Host:
        """The model's row of the tables, which grows by what the provider refuses."""
        return self._access.host

    def _counting(self) -> Counting | None:
        """How the provider counts a request's tokens, if it does."""
        return None

    def _opening(self, request: Request, transcript: T) -> bytes:
        """An item that goes before the messages, with its comma."""
        return b""

    def _ending(self, request: Request, transcript: T) -> bytes:
        """The last items, which are encoded for each request."""
        return transcript.ending()

    def _warn_once(self, about: str, message: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            logger.warning("%s", message)

    def _prepare(self, request: Request, host: Host, deltas: Deltas) -> tuple[bytes, Reader[Any]]:
        """The body of a request, and the reader of its reply."""
        if (settings := host.allowed(request.settings)) is not request.settings:
            request = request.replace(settings=settings)
        key = (self.id, request.purpose)
        kept = request.memo.pop(key, None)  # out of the memo while it may be half changed
        usable = kept and (kept.host is host or kept.host == host)
        transcript = self._transcript(request, host, kept if usable else None)
        transcript.catch_up(request.messages)
        request.memo[key] = transcript
        reader = self._reader(request, transcript, deltas)
        return self._body(request, transcript), reader

    def _transcript(self, request: Request, host: Host, kept: T | None) -> T:
        return kept if kept and kept.leads_to(request.messages) else self._new_transcript(host)

    def _new_transcript(self, host: Host) -> T:
        return self._transcript_type(self.id, host)

    def _body(self, request: Request, transcript: T) -> bytes:
        start, opening = self._start(request, transcript), self._opening(request, transcript)
        ending = self._ending(request, transcript)
        # With no ending, the last comma has to go; a view of the rest saves a copy.
        with memoryview(transcript.encoded)[: None if ending else -1] as encoded:
            return b"".join([start, opening, encoded, ending, b"]}"])

    def _start(self, request: Request, transcript: T) -> bytes:
        """The body of a request, up to its first message."""
        ours = self._fields(request, transcript)
        for name in transcript.host.refused:
            ours.pop(name, None)
        fields = to_json(_merged(ours, request.settings.extra))[:-1]
        comma = "," if len(fields) > 1 else ""
        return fields + f'{comma}"{self._messages_key}":['.encode()

    @cached_property
    def _transport(self) -> "Transport":
        return self._transport_to(self._path())

    def _transport_to(self, path: str, **headers: str) -> "Transport":
        from turnlog.models.transport import Transport

        access, name = self._access, self.name

        async def locate() -> Endpoint:
            await access.prepare()
            endpoint = access.locate(name, path)
            return replace(endpoint, headers=endpoint.headers | headers)

        return Transport(
            self.id,
            locate,
            timeout=self._timeout,
            max_concurrency=self._max_concurrency,
            max_hint=self.retry.max_hint,
        )


def encoded_once(declare: Callable[[ToolSpec], Item]) -> Callable[[ToolSpec], msgspec.Raw]:
    """Decorate a function that declares a tool, so that it gives JSON and remembers it."""
    return lru_cache(maxsize=2048)(lambda tool: msgspec.Raw(to_json(declare(tool))))


def _merged(fields: Item, extra: Item) -> Item:
    """Objects are merged, `tools` are added to ours, and `None` takes a field out."""
    merged = fields | extra if extra else fields
    for key in extra.keys() & fields.keys() if extra else ():
        ours, theirs = fields[key], extra[key]
        if isinstance(ours, dict) and isinstance(theirs, dict):
            if theirs.get("type", ours.get("type")) == ours.get("type"):
                merged[key] = _merged(ours, theirs)
        elif key == "tools" and ours and theirs is not None:
            merged[key] = [*ours, *theirs]
    return {key: value for key, value in merged.items() if value is not None}
