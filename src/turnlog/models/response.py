"""A provider's response, as it arrives: a stream of events, a whole reply in JSON, or an error."""

import time
import zlib
from typing import Any

from turnlog.errors import ModelError
from turnlog.models.failures import failure, http_failure
from turnlog.models.http import Exchange, TransferError
from turnlog.models.reader import Reader
from turnlog.models.sse import MAX_EVENT_BYTES, json_values

LINGER_SECONDS = 0.5  # for the end after the last event: only then can the connection be reused
MAX_ERROR_BYTES = 64 * 1024


class _Gzip:
    """Reads a body of many members too, which libcurl does not: a gateway may zip each event."""

    _EITHER_HEADER = zlib.MAX_WBITS | 32

    def __init__(self) -> None:
        self._member = zlib.decompressobj(self._EITHER_HEADER)

    def inflate(self, data: bytes) -> bytes:
        plain = bytearray()
        while data:
            if self._member.eof:
                self._member = zlib.decompressobj(self._EITHER_HEADER)
            try:
                plain += self._member.decompress(data, MAX_EVENT_BYTES)
            except zlib.error as error:
                raise ModelError(f"the response cannot be decompressed ({error})") from None
            _check_size(plain)
            data = self._member.unused_data
        return bytes(plain)


class Response:
    """Gives a reader the events in an exchange's response. `timeout` limits a silence."""

    _status = 0
    _is_plain = False  # it is an error, or JSON, and so no stream
    _has_events = False
    _gzip: _Gzip | None = None

    def __init__(
        self, exchange: Exchange, reader: Reader[Any], model_id: str, timeout: float
    ) -> None:
        self._exchange, self._reader, self._model_id = exchange, reader, model_id
        self._events, self._timeout, self._sent_at = reader.events(), timeout, time.monotonic()
        self._text = bytearray()  # all that has come before any event
        exchange.deadline = self._sent_at + timeout

    def take(self, data: bytes) -> None:
        """Read more of the body, or raise the `ModelError` that it reports."""
        if not self._status:
            self._read_head()
        if self._gzip:
            data = self._gzip.inflate(data)
        if not self._has_events:
            self._begin(data)
            if self._is_plain:
                return
        self._read(self._events.feed(data))

    def end(self, broken: TransferError | TimeoutError | None) -> None:
        """Raise a `ModelError` unless the reader has had a whole reply."""
        if self._reader.done:
            return
        if not self._status:
            self._read_head()
        if self._status not in (0, 200):  # that says what kind of error it is, even if cut off
            raise self._http_failure()
        is_taken = self._has_events or (self._status == 200 and broken is not None)
        self._reader.is_cut_off = is_taken or isinstance(broken, TimeoutError)
        if isinstance(broken, TransferError):
            raise ModelError(str(broken), retryable=broken.retryable)
        if broken:
            raise ModelError(f"nothing arrived for {self._timeout:g} seconds")
        if self._is_plain:
            self._read_whole()
            return
        self._read(self._events.close())
        if not self._has_events:
            raise self._holds_no("events")
        if not (self._reader.done or self._reader.finish):
            raise ModelError("the stream ended before the reply did")

    def _begin(self, data: bytes) -> None:
        self._reader.first_chunk = time.monotonic() - self._sent_at
        if not (self._is_plain or self._text.strip()):
            self._is_plain = self._status != 200 or _is_json(data)
        self._text += data if self._is_plain else data[: MAX_ERROR_BYTES - len(self._text)]
        if self._status != 200 and len(self._text) >= MAX_ERROR_BYTES:
            raise self._http_failure()
        _check_size(self._text)

    def _read_head(self) -> None:
        self._status, self._reader.headers = self._exchange.head()
        if self._reader.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            self._gzip = _Gzip()

    def _read(self, events: list[Any]) -> None:
        reader, exchange = self._reader, self._exchange
        if events:
            self._has_events = True
            reader.feed(events)
        if self._events.error is not None:
            raise failure(self._events.error, provider=self._model_id)
        if reader.done or (self._events.done and self._has_events):
            reader.done = True
            exchange.deadline = min(exchange.deadline, time.monotonic() + LINGER_SECONDS)
        elif events and reader.advanced:
            exchange.deadline = time.monotonic() + self._timeout

    def _read_whole(self) -> None:
        """Some gateways ignore `stream`, and answer with the whole reply as plain JSON."""
        reader = self._reader
        try:
            for value in json_values(self._text.decode("utf-8-sig", "replace")):
                reader.feed_whole(value)
        except (ValueError, RecursionError):
            reader.finish, reader.done = None, False
        if not reader.finish:
            raise self._holds_no("reply")

    def _http_failure(self) -> ModelError:
        text = bytes(self._text[:MAX_ERROR_BYTES])
        return http_failure(self._status, self._reader.headers, text, self._model_id)

    def _holds_no(self, what: str) -> ModelError:
        error = failure(bytes(self._text[:MAX_ERROR_BYTES]), provider=self._model_id)
        error.message = f"the response holds no {what}: {error.message}"
        return error


def _check_size(text: bytearray) -> None:
    if len(text) >= MAX_EVENT_BYTES:
        raise ModelError(f"the response has {MAX_EVENT_BYTES} bytes or more", retryable=False)


def _is_json(data: bytes) -> bool:
    return data.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")
