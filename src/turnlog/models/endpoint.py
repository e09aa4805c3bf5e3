"""Where a model's requests go, and with which credentials."""

import asyncio
import inspect
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import quote, unquote, urlsplit

from turnlog.errors import InvalidInput, MissingExtra, ModelError
from turnlog.models.hosts import Host
from turnlog.models.proxies import proxy_for

T = TypeVar("T")
Key = str | Callable[[], str] | Callable[[], Awaitable[str]]
Signer = Callable[[str, bytes], Awaitable[dict[str, str]]]

_BEARER_VARIABLES = {"ANTHROPIC_AUTH_TOKEN"}
_NETWORK_ERROR = re.compile("Connect|Timeout|Transport|ServiceRequest")  # as the SDKs name them
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoint:
    """Everything needed to send a request.

    Attributes:
        address: The URL without its query, which is safe to show.
        key_advice: What to do if the host does not accept the credentials.
        signer: Gives the credentials for one URL and body, where they do not last.
    """

    address: str
    key_advice: str
    url: str = field(repr=False)
    proxy: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    signer: Signer | None = field(repr=False)
    headers: dict[str, str] = field(repr=False, default_factory=dict)

    def having(self, headers: dict[str, str]) -> "Endpoint":
        """This endpoint with more headers. One that it already has is not replaced."""
        given = {header.lower() for header in self.headers}
        added = {k: v for k, v in headers.items() if k.lower() not in given}
        for header, value in added.items():
            if not HEADER_NAME.fullmatch(header):
                raise ModelError(f"HTTP allows no header named {header!r:.80}.", retryable=False)
            if not (value.isascii() and value.isprintable()):
                problem = f"The {header} header has a character that HTTP does not allow."
                if _SECRET_HEADER.search(header):
                    raise ModelError(f"{problem} {self.key_advice}", "auth")
                raise ModelError(problem, retryable=False)
        secrets = [v.rpartition(" ")[2] for k, v in added.items() if _SECRET_HEADER.search(k)]
        return replace(
            self, headers=self.headers | added, secrets=(*self.secrets, *filter(None, secrets))
        )

    async def signed(self, signer: Signer, body: bytes) -> "Endpoint":
        """This endpoint with the credentials for one request."""
        return self.having(await obtain(signer(self.url, body), self.key_advice))

    def redact(self, text: str) -> str:
        """`text` without the secrets in it."""
        for secret in self.secrets:
            # A stand-in key such as "x" must not eat the letters of other words.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b"
            text = re.sub(pattern, "[redacted]", text)
        return text


@dataclass
class Access:
    """What the user said about reaching a host. The environment supplies the rest."""

    host: Host
    base_url: str | None = field(repr=False)
    api_key: Key | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)

    async def prepare(self) -> None:
        """Do what `locate` needs and may block on, such as finding a cloud's credentials."""

    def locate(self, name: str, path: str) -> Endpoint:
        """The endpoint at `path` under the base URL, by the environment as it is now."""
        base = urlsplit(self._base(name))
        path, _, query = path.partition("?")
        address = f"{base.scheme}://{base.netloc}{base.path.rstrip('/')}{path}"
        query = "&".join(filter(None, [base.query, query]))
        given, advice = self._credentials(address)
        proxy = proxy_for(address)
        pairs = [pair.partition("=") for pair in base.query.split("&")]
        secrets = [value for key, _, value in pairs if _SECRET_HEADER.search(key)]
        password = urlsplit(proxy or "").password or ""
        secrets += [password, unquote(password)]
        url = _in_ascii(f"{address}?{query}" if query else address)
        signer, headers = (None, given) if isinstance(given, dict) else (given, {})
        endpoint = Endpoint(address, advice, url, proxy, tuple(filter(None, secrets)), signer)
        return endpoint.having(self.headers).having(headers)

    def named_url(self) -> str:
        """The base URL as the user or the table gives it, which may be empty or malformed."""
        return self.base_url or first_set(self.host.url_variables)[1] or self.host.url

    def address(self, name: str) -> tuple[str, int] | None:
        """The host and port of the base URL, or `None` if there is no usable one."""
        try:
            base = urlsplit(self._base(name))
        except ModelError:
            return None
        return base.hostname or "", base.port or (443 if base.scheme == "https" else 80)

    def _base(self, name: str) -> str:
        host, url = self.host, self.named_url()
        if not url:
            raise misconfigured(f"{host.name} has no address. Set {host.url_variables[-1]}.")
        if problem := _url_problem(url):
            raise misconfigured(f"{first_set(host.url_variables)[0]} {problem}")
        parts = urlsplit(url)
        if parts.path.strip("/"):
            return url
        if host.name == "azure" and (version := os.environ.get("OPENAI_API_VERSION")):
            path = f"/openai/deployments/{name}"
            return parts._replace(path=path, query=f"api-version={version}").geturl()
        return parts._replace(path=host.root).geturl()

    def _trusts(self, address: str) -> bool:
        """Whether the environment's credentials may be sent to `address`."""
        configured = first_set(self.host.url_variables)[1] or self.host.url
        return self.host.owns(address) or urlsplit(address)[:2] == urlsplit(configured)[:2]

    def _credentials(self, address: str) -> tuple[dict[str, str] | Signer, str]:
        """The headers that hold the key, or what makes them; and the advice if they fail."""
        host = self.host
        variable, key = first_set(host.key_variables)
        if callable(self.api_key):
            return self._ask_for_key, "Check the function in api_key=."
        if self.api_key is not None:
            variable, key, advice = "", self.api_key.strip(), "Check api_key=."
        elif not self._trusts(address):
            key, advice = "", f"Pass api_key=: {variable} is sent only to its own host."
        else:
            advice = f"Check {variable}." if key else f"Set {variable}, or pass api_key=."
        if not key:
            if host.owns(address) and not any(map(_SECRET_HEADER.search, self.headers)):
                raise ModelError(f"{host.name} needs an API key. {advice}", "auth")
            return {}, advice
        header = "Authorization" if variable in _BEARER_VARIABLES else host.key_header
        return _key_in(header, key), advice

    async def _ask_for_key(self, url: str, body: bytes) -> dict[str, str]:
        assert callable(self.api_key)
        key: object = await asyncio.to_thread(self.api_key)  # it may fetch a token
        key = await key if inspect.isawaitable(key) else key
        if not (isinstance(key, str) and key.strip()):
            raise TypeError(f"it gave {type(key).__name__}, not a key")
        return _key_in(self.host.token_header or self.host.key_header, key.strip())


async def obtain(getting: Awaitable[T], advice: str) -> T:
    """Await credentials. A failure is a `ModelError`, so that `Fallback` moves on."""
    try:
        return await getting
    except (ModelError, MissingExtra):
        raise
    except Exception as error:
        problem = f"There are no credentials ({type(error).__name__}: {error})."
        if _NETWORK_ERROR.search(type(error).__name__):
            raise ModelError(problem) from error  # the server that gives tokens may come back
        raise ModelError(f"{problem} {advice}", "auth") from error


def _in_ascii(url: str) -> str:
    """A URL as it is sent, and so as it is signed."""
    parts = urlsplit(url)
    with suppress(UnicodeError):  # the request then fails, and says what is wrong with the name
        parts = parts._replace(netloc=parts.netloc.encode("idna").decode())
    return quote(parts.geturl(), safe="%/:?[]@!$&'()*+,;=")


def _key_in(header: str, key: str) -> dict[str, str]:
    return {header: f"Bearer {key}" if header == "Authorization" else key}


def check_base_url(url: str) -> None:
    """Raise `InvalidInput` unless requests can be sent under `url`."""
    if problem := _url_problem(url):
        raise InvalidInput(f"base_url {problem}")


def _url_problem(url: str) -> str | None:
    if "@" in url.partition("?")[0].partition("//")[2].partition("/")[0]:
        return "holds a user name or password. Pass those in headers= instead."
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return None
    except ValueError:
        pass
    shown = url.partition("?")[0].rpartition("@")[2]
    return f"must be an http:// or https:// URL, not {shown!r}."


def first_set(variables: tuple[str, ...]) -> tuple[str, str]:
    """The first of `variables` that is set, and its value; else the first, and nothing."""
    values = ((variable, os.environ.get(variable, "").strip()) for variable in variables)
    return next((pair for pair in values if pair[1]), (variables[0], ""))


def misconfigured(message: str) -> ModelError:
    """The error for a set-up that no retry can mend."""
    return ModelError(message, "unavailable", retryable=False)
