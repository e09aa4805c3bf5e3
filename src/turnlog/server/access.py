"""Who is calling, and whether a request from there is let in at all."""

import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request

from turnlog import InvalidInput
from turnlog.runtime.inputs import labels_of
from turnlog.server.errors import HTTPError

_FORWARDING = re.compile(
    r"forwarded|via|cdn-loop|x-(forwarded|original|envoy)-.*|.*-(real|client|connecting)-ip"
    r"|tailscale-.*"
)
_PORT = re.compile(r":\d*$")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\s]+")

Person = tuple[str, frozenset[tuple[str, str]]]


@dataclass(frozen=True)
class Caller:
    """Who sent a request.

    Attributes:
        user: Whose sessions are theirs.
        operator: Whether they see everything in every user's sessions, and answer waits there.
        roles: The roles whose gates an operator may answer, or `True` for all. The role `"user"`
            cannot be given: everyone holds it in their own sessions, and in no others.
        scope: Labels, such as a tenant's. The caller reaches only sessions that have them, and a
            session that they write gets them. An end user also keeps their own that lack them.
    """

    user: str
    operator: bool = False
    roles: Collection[str] | Literal[True] = ()
    scope: Mapping[str, str] | None = field(default=None, hash=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.scope is not None:
            try:
                object.__setattr__(self, "scope", labels_of(self.scope))
            except InvalidInput as error:  # the application's fault, not the request's
                raise TypeError(f"A caller's scope is wrong. {error}") from None
        if not isinstance(self.user, str) or not isinstance(self.operator, bool):
            raise TypeError(f"A caller's user is text, and operator is a bool; not {self!r:.120}.")
        if self.roles is not True:
            if not is_names(self.roles):
                raise TypeError(f"roles must be a list of names, or True; not {self.roles!r:.120}.")
            object.__setattr__(self, "roles", tuple(sorted(self.roles)))

    @property
    def person(self) -> Person:
        """What tells this caller from every other, even one of that name in another scope."""
        return self.user, frozenset((self.scope or {}).items())

    def holds(self, role: str, owner: str) -> bool:
        """Check the caller's role in a session.

        Args:
            role: The role that a gate names.
            owner: The user whose session it is.

        Returns:
            Whether the caller holds it there.
        """
        if role == "user":
            return self.user == owner
        return self.operator and (self.roles is True or role in self.roles)


def is_names(value: object) -> bool:
    """Whether a value is a collection of names. A bare name would match its own letters."""
    if isinstance(value, str) or not isinstance(value, Collection):
        return False
    return all(isinstance(name, str) for name in value)


Authenticate = Callable[[Request], Awaitable[Caller | None] | Caller | None]

OWNER = Caller("default", operator=True, roles=True)


class AuthGuard:
    """Checks where a request comes from, and names its caller."""

    def __init__(
        self, token: str | None, authenticate: Authenticate | None, origins: Sequence[str]
    ) -> None:
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise InvalidInput(
                "A token must be one or more visible ASCII characters, with no spaces."
            )
        self._token, self._authenticate = token, authenticate
        self.origins = [origin.lower().removesuffix("/") for origin in origins]
        if isinstance(origins, str) or not all(map(_ORIGIN.fullmatch, self.origins)):
            raise InvalidInput(
                f"origins must be a list such as ['http://localhost:3000'], not {origins!r:.200}."
            )

    @property
    def has_token(self) -> bool:
        """Whether a bearer token is one way in."""
        return self._token is not None

    @property
    def can_revoke(self) -> bool:
        """Whether a request that was let in may later be refused, or be someone else's."""
        return self._authenticate is not None

    async def admit(self, request: Request, *, mounted: bool) -> Caller:
        """The caller of a request, or an `HTTPError`."""
        self._check_origin(request)
        if self._token is None and self._authenticate is None:
            doubt = _not_local(request) or _not_browsing_here(request.headers, self.origins)
            if doubt := "the app is mounted in another" if mounted else doubt:
                raise HTTPError(
                    403,
                    "not_local",
                    f"This server trusts only direct callers on its own machine, and {doubt}. "
                    "Give create_app token= or authenticate=, or `turnlog serve` --token.",
                )
            return OWNER
        if self._bears_token(request):
            return OWNER
        if caller := await self._identified(request):
            return caller
        raise HTTPError(401, "unauthenticated", "The request's credentials are missing or wrong.")

    def _check_origin(self, request: Request) -> None:
        headers = request.headers
        origin = headers.get("origin")
        if origin is None or origin in self.origins:
            return
        # Behind a proxy that rewrites Host, only the browser knows that the page is our own.
        site = headers.get("sec-fetch-site")
        if site == "same-origin" if site else origin.partition("://")[2] == headers.get("host"):
            return
        raise HTTPError(
            403,
            "foreign_origin",
            f"Pages at {origin!r:.100} may not call this server. To allow it, list it in origins=.",
        )

    def _bears_token(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._token is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(given.strip().encode(), self._token.encode())

    async def _identified(self, request: Request) -> Caller | None:
        if self._authenticate is None:
            return None
        found: object
        if inspect.iscoroutinefunction(self._authenticate):
            found = self._authenticate(request)
        else:
            found = await run_in_threadpool(self._authenticate, request)
        caller = await found if inspect.isawaitable(found) else found
        if caller is not None and not isinstance(caller, Caller):
            raise TypeError(
                f"authenticate must return a Caller or None, not a {type(caller).__name__}."
            )
        return caller


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Whether a host's name or address always means this machine."""
    try:
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _not_local(request: Request) -> str | None:
    """Why the request may have come from elsewhere, if it may."""
    ends = request.scope.get("client"), request.scope.get("server")
    if not all(end and is_loopback(end[0]) for end in ends):
        return "this connection is not on loopback"
    if request.scope.get("root_path") or any(map(_FORWARDING.fullmatch, request.headers)):
        return "this request came through a proxy"
    if request.scope.get("http_version") == "1.0":  # nginx's default, with no header to tell by
        return "this request is in HTTP/1.0, as from a proxy"
    if not _names_this_machine(host := request.headers.get("host", "")):
        return f"this request is for the host {host!r:.100}"
    return None


def _not_browsing_here(headers: Headers, origins: Sequence[str]) -> str | None:
    """Why a browser seems to have asked for another address, which a proxy has rewritten."""
    site = headers.get("sec-fetch-site")
    # A browser sends Sec-Fetch-* to loopback and to HTTPS, and to no other address.
    if site is None and "upgrade-insecure-requests" in headers:
        return "this request is from a browser that opened another address"
    for name in ("origin", "referer"):
        if page := _ORIGIN.match(headers.get(name, "").lower()):
            is_invited = page[0] in origins and site != "same-origin"
            if not (is_invited or _names_this_machine(page[0].partition("://")[2])):
                return f"this request is from a page at {page[0]!r:.100}"
    return None


def _names_this_machine(host_and_port: str) -> bool:
    return is_loopback(_PORT.sub("", host_and_port))
