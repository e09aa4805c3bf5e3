"""Where a model's requests go, by which proxy, and with which key."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from turnlog.errors import InvalidInput, ModelError
from turnlog.models.hosts import Host

_BEARER_VARIABLES = {"ANTHROPIC_AUTH_TOKEN"}
_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoint:
    """Everything needed to send a request.

    Attributes:
        address: The URL without its query, which is safe to show.
        key_advice: What to do if the host does not accept the credentials.
    """

    address: str
    key_advice: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    proxy: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def redact(self, text: str) -> str:
        """`text` without the secrets in it."""
        for secret in self.secrets:
            # A stand-in key such as "x" must not eat the letters of other words.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b"
            text = re.sub(pattern, "[redacted]", text)
        return text


@dataclass(frozen=True)
class Access:
    """What the user said about reaching a host. The environment supplies the rest."""

    host: Host
    base_url: str | None = field(repr=False)
    api_key: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)

    def locate(self, name: str, path: str) -> Endpoint:
        """The endpoint at `path` under the base URL, by the environment as it is now."""
        base = urlsplit(self._base(name))
        path, _, query = path.partition("?")
        address = f"{base.scheme}://{base.netloc}{base.path.rstrip('/')}{path}"
        query = "&".join(filter(None, [base.query, query]))
        credentials, advice = self._credentials(address)
        given = {header.lower() for header in self.headers}
        headers = {k: v for k, v in credentials.items() if k.lower() not in given} | self.headers
        for header, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ModelError(
                    f"The {header} header has a character that HTTP does not allow. {advice}",
                    "auth",
                )
        proxy = _proxy_for(address)
        secrets = [v.rpartition(" ")[2] for k, v in headers.items() if _SECRET_HEADER.search(k)]
        pairs = [pair.partition("=") for pair in base.query.split("&")]
        secrets += [value for key, _, value in pairs if _SECRET_HEADER.search(key)]
        password = urlsplit(proxy or "").password or ""
        secrets += [password, unquote(password)]
        url = f"{address}?{query}" if query else address
        return Endpoint(address, advice, url, headers, proxy, tuple(filter(None, secrets)))

    def address(self, name: str) -> tuple[str, int] | None:
        """The host and port of the base URL, or `None` if there is no usable one."""
        try:
            base = urlsplit(self._base(name))
        except ModelError:
            return None
        return base.hostname or "", base.port or (443 if base.scheme == "https" else 80)

    def _base(self, name: str) -> str:
        host = self.host
        variable, url = _first_set(host.url_variables)
        url = self.base_url or url or host.url
        if not url:
            raise _misconfigured(f"{host.name} has no address. Set {host.url_variables[-1]}.")
        if problem := _url_problem(url):
            raise _misconfigured(f"{variable} {problem}")
        parts = urlsplit(url)
        if parts.path.strip("/"):
            return url
        if host.name == "azure" and (version := os.environ.get("OPENAI_API_VERSION")):
            path = f"/openai/deployments/{name}"
            return parts._replace(path=path, query=f"api-version={version}").geturl()
        return parts._replace(path=host.root).geturl()

    def _credentials(self, address: str) -> tuple[dict[str, str], str]:
        host = self.host
        configured = _first_set(host.url_variables)[1] or host.url
        variable, key = _first_set(host.key_variables)
        if self.api_key is not None:
            variable, key, advice = "", self.api_key.strip(), "Check api_key=."
        elif not host.owns(address) and urlsplit(address)[:2] != urlsplit(configured)[:2]:
            key, advice = "", f"Pass api_key=: {variable} is sent only to its own host."
        else:
            advice = f"Check {variable}." if key else f"Set {variable}, or pass api_key=."
        if not key:
            if host.owns(address) and not any(map(_SECRET_HEADER.search, self.headers)):
                raise ModelError(f"{host.name} needs an API key. {advice}", "auth")
            return {}, advice
        if host.key_header == "Authorization" or variable in _BEARER_VARIABLES:
            return {"Authorization": f"Bearer {key}"}, advice
        return {host.key_header: key}, advice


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


def _first_set(variables: tuple[str, ...]) -> tuple[str, str]:
    """The first of `variables` that is set, and its value; else the first, and nothing."""
    values = ((variable, os.environ.get(variable, "").strip()) for variable in variables)
    return next((pair for pair in values if pair[1]), (variables[0], ""))


def _proxy_for(address: str) -> str | None:
    from urllib.request import getproxies, proxy_bypass  # slow to import

    parts, proxies = urlsplit(address), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc):
        return None
    scheme, separator, _ = proxy.partition("://")
    if separator and scheme not in ("http", "https"):
        raise _misconfigured(
            f"A {scheme} proxy is not supported. Set {parts.scheme.upper()}_PROXY to an HTTP "
            f"proxy, or add {parts.hostname} to NO_PROXY."
        )
    return proxy if separator else f"http://{proxy}"


def _misconfigured(message: str) -> ModelError:
    return ModelError(message, "unavailable", retryable=False)
