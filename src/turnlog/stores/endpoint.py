"""A server's URL: our options in it, and failures told in bounded time and without its password."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from turnlog.errors import InvalidInput, StoreError

T = TypeVar("T")


class NoAnswer(TimeoutError):
    """The server did not answer in time."""


class _Translation:
    """A block that raises other errors in place of some."""

    def __init__(
        self, errors: tuple[type[Exception], ...], translate: Callable[[Exception], Exception]
    ) -> None:
        self._errors, self._translate = errors, translate

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error and isinstance(error, self._errors):
            raise self._translate(error) from None


class Endpoint:
    """Where a server is. A store takes its own options out, and gives `url` to its driver.

    Attributes:
        name: The URL with no credentials and no options.
        database: Its path, without slashes around it.
        options: Those in its query that have not been taken.
        timeout: The seconds that one operation may take.
        explaining: In its block, the failures of the driver and the network become `StoreError`.
    """

    def __init__(self, url: str, product: str, failures: tuple[type[Exception], ...]) -> None:
        self._product = product
        self._failures: tuple[type[Exception], ...] = (OSError, *failures)
        self.explaining = _Translation(self._failures, lambda e: self.failure(self.describe(e)))
        try:
            self._parts = parts = urlsplit(url)
            ports = [urlsplit(f"//{host}").port for host in self._hosts().split(",")]
        except ValueError:
            ports = []
        if not ports or "@" in parts.path + parts.query + parts.fragment:
            raise InvalidInput(
                f"The {product} URL cannot be read. Check its port, and percent-encode any "
                "@ / ? # [ ] in its password and options."
            )
        self.options = dict(parse_qsl(parts.query, keep_blank_values=True))
        passwords = [value for name, value in self.options.items() if "password" in name]
        self._secrets = [parts.password or "", unquote(parts.password or ""), *passwords]
        self.name = f"{parts.scheme}://{self._hosts()}{parts.path}"
        self.database = parts.path.strip("/")
        self.timeout = self.take_number("timeout") or 10

    def _hosts(self) -> str:
        return self._parts.netloc.rpartition("@")[2]

    @property
    def url(self) -> str:
        """The URL without the options that were taken."""
        scheme, netloc, path, *_ = self._parts
        query = urlencode(self.options, quote_via=quote)
        return f"{scheme}://{netloc}{path}?{query}".removesuffix("?")

    def take(self, name: str, default: str) -> str:
        """Remove an option from the URL, and return its value."""
        return self.options.pop(name, default)

    def take_number(self, name: str) -> float | None:
        """`take` for a positive number."""
        if name not in self.options:
            return None
        text = self.options.pop(name)
        try:
            if 0 < float(text) < 1e10:
                return float(text)
        except ValueError:
            pass
        raise InvalidInput(f"{name}={text!r} in {self.name} must be a positive number.")

    async def bounded(self, operation: Coroutine[Any, Any, T]) -> T:
        """The operation's result, or `StoreError` if the driver fails or the time is up."""
        with self.explaining:
            return await self.within(self.timeout, operation)

    async def within(self, seconds: float, operation: Coroutine[Any, Any, T]) -> T:
        """The operation's result, or `NoAnswer` after so many seconds."""
        if seconds <= 0:
            operation.close()
            raise self.no_answer()
        loop = asyncio.get_running_loop()
        limit = asyncio.timeout(None)
        # In two stages, so that a loop that was itself blocked gets time to read the answer.
        timer = loop.call_later(seconds / 2, lambda: limit.reschedule(loop.time() + seconds / 2))
        try:
            async with limit:
                return await operation
        except self._failures:
            if limit.expired():
                raise self.no_answer() from None
            raise
        finally:
            timer.cancel()

    def no_answer(self) -> NoAnswer:
        """The error for a time-out."""
        return NoAnswer(f"no answer in {self.timeout:g} s")

    def failure(self, problem: str) -> StoreError:
        """An error that names the server."""
        return StoreError(f"{self._product} at {self.name}: {problem}")

    def describe(self, error: Exception) -> str:
        """What a driver's error says, with any password blotted out."""
        text = str(error) or type(error).__name__
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text
