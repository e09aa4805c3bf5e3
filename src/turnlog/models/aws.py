"""What AWS puts around Bedrock's requests and replies: signatures, and binary event frames."""

import asyncio
import re
import struct
import threading
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec

from turnlog.errors import ModelError, needs_extra
from turnlog.models.endpoint import Access, Signer, first_set, misconfigured, obtain
from turnlog.models.sse import MAX_EVENT_BYTES, decode_events
from turnlog.session.text import to_json

E = TypeVar("E")

_REGION = re.compile(r"[a-z]+(-[a-z]+)+-\d+")
_URL_REGION = re.compile(rf"bedrock-runtime(?:-fips)?\.({_REGION.pattern})\.")
_ADVICE = "Check your AWS credentials and region, or set AWS_BEARER_TOKEN_BEDROCK."
_PRELUDE = struct.Struct(">III")
# The size of each type of header value. Those of types 6 and 7 state their own.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


@dataclass
class AWSAccess(Access):
    """Without an API key, requests are signed by botocore, which blocks and so runs in a thread."""

    region: str | None = None
    aws: Any = field(default=None, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    async def prepare(self) -> None:
        keyed = self._is_keyed()
        if not (keyed and (self._region() or super().named_url())):
            await obtain(asyncio.to_thread(self._read_profile, not keyed), _ADVICE)

    def named_url(self) -> str:
        if url := super().named_url():
            return url
        region = self._required_region()
        return f"https://bedrock-runtime.{region}.amazonaws.com" + ".cn" * region.startswith("cn-")

    def _is_keyed(self) -> bool:
        if self.api_key is not None or "authorization" in map(str.lower, self.headers):
            return True
        return self.aws is None and bool(first_set(self.host.key_variables)[1])

    def _region(self) -> str:
        in_url = _URL_REGION.search(super().named_url())
        from_variables = first_set(("AWS_REGION", "AWS_DEFAULT_REGION"))[1]
        return in_url[1] if in_url else self.region or from_variables

    def _required_region(self) -> str:
        if not _REGION.fullmatch(region := self._region()):
            problem = f"{region!r} is no AWS region" if region else "bedrock needs a region"
            raise misconfigured(f"{problem}. Set AWS_REGION, or pass region=.")
        return region

    def _credentials(self, address: str) -> tuple[dict[str, str] | Signer, str]:
        # A signature holds no secret and is good for one host alone, so any host may have one.
        return super()._credentials(address) if self._is_keyed() else (self._sign, _ADVICE)

    def _read_profile(self, for_credentials: bool) -> None:
        with needs_extra("bedrock"):
            import botocore.session

        with self._lock:
            if self._region() and self.aws is not None:
                return
            session = botocore.session.Session()
            self.region = self._region() or session.get_config_variable("region")
            if for_credentials and self.aws is None:
                self._required_region()
                self.aws = session.get_credentials()
                if self.aws is None:
                    raise LookupError("botocore found none")

    async def _sign(self, url: str, body: bytes) -> dict[str, str]:
        return await asyncio.to_thread(self._signature, url, body)

    def _signature(self, url: str, body: bytes) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        host = {name: value for name, value in self.headers.items() if name.lower() == "host"}
        request = AWSRequest("POST", url, host, body)
        current = self.aws.get_frozen_credentials()  # renewed here, if they are about to expire
        SigV4Auth(current, "bedrock", self._required_region()).add_auth(request)
        return dict(request.headers.items())


class EventFrames(Generic[E]):
    """Turns AWS's event stream, cut anywhere, into typed events.

    Attributes:
        error: What an exception in the stream says. Nothing after it is read.
    """

    def __init__(self, decoder: msgspec.json.Decoder[E]) -> None:
        self._decoder = decoder
        self._held = bytearray()
        self.done = False
        self.error: bytes | None = None

    def feed(self, chunk: bytes) -> list[E]:
        """The events that `chunk` completes."""
        held, payloads, at = self._held, [], 0
        held += chunk
        while len(held) - at >= _PRELUDE.size and self.error is None:
            size, header_size, checksum = _PRELUDE.unpack_from(held, at)
            if zlib.crc32(held[at : at + 8]) != checksum or not 16 <= size <= MAX_EVENT_BYTES:
                raise ModelError(f"the response is no event stream: {bytes(held[at:][:200])!r}")
            if len(held) - at < size:
                break
            frame, at = bytes(held[at : at + size]), at + size
            if zlib.crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
                raise ModelError("an event was damaged on its way")
            end = _PRELUDE.size + header_size
            if problem := _problem(frame[_PRELUDE.size : end]):
                said = msgspec.Raw(frame[end:-4]) if end < size - 4 else {"message": problem[1]}
                self.error = to_json({"type": problem[0], "error": said})
            else:
                payloads.append(frame[end:-4])
        del held[:at]
        return decode_events(payloads, self._decoder)

    def close(self) -> list[E]:
        """Nothing: a frame that is cut short is no event."""
        return []


@lru_cache(maxsize=64)  # a stream repeats the same few headers
def _problem(block: bytes) -> tuple[str, str] | None:
    """The name and message of the error that a frame's headers announce, if they do."""
    headers, at = {}, 0
    try:
        while at < len(block):
            name, at = block[at + 1 : at + 1 + block[at]], at + 1 + block[at]
            size, at = _VALUE_SIZES.get(block[at]), at + 1
            if size is None:
                size, at = int.from_bytes(block[at : at + 2]), at + 2
            headers[name], at = block[at : at + size].decode(errors="replace"), at + size
    except IndexError:
        raise ModelError("the headers of an event cannot be read") from None
    if headers.get(b":message-type", "event") == "event":
        return None
    name_of_error = headers.get(b":exception-type") or headers.get(b":error-code", "")
    return name_of_error, headers.get(b":error-message", "")
