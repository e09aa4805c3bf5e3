"""The options in a Postgres URL that asyncpg does not know, as libpq and hosted services use them.

asyncpg would send each of them to the server as a setting.
"""

import ssl
from dataclasses import dataclass
from typing import Any

from turnlog.errors import InvalidInput
from turnlog.stores.endpoint import Endpoint

_SYNONYMS = {
    "connect_timeout": "timeout",
    "connection_limit": "connections",
    "fallback_application_name": "application_name",
    "schema": "search_path",
}

# They tune a driver or its pool. The store's own time-outs and pool do those jobs.
_NEEDLESS = (
    "client_encoding", "keepalives", "keepalives_count", "keepalives_idle", "keepalives_interval",
    "load_balance_hosts", "pool_timeout", "prepared_statement_cache_size", "socket_timeout",
    "sslcompression", "statement_cache_size", "supa", "tcp_user_timeout", "uselibpqcompat",
)  # fmt: skip

_VERIFY = "To be sure of the server, use sslmode=verify-full&sslrootcert=system in its place."

# The values that ask for no more than asyncpg does, and the remedy for any other. Most are
# safeguards, so dropping them in silence would be wrong.
_LIMITED = {
    "channel_binding": (("disable", "prefer"), _VERIFY),
    "gssencmode": (("disable", "prefer"), _VERIFY),
    "require_auth": ((), _VERIFY),
    "sslaccept": (("accept_invalid_certs",), _VERIFY),
    "hostaddr": ((), "Give the address as the URL's host."),
    "requirepeer": ((), "Remove it."),
    "sslcertmode": (("allow",), "Remove it."),
    "sslcrldir": ((), "Name one file with sslcrl."),
    "sslsni": (("1",), "Remove it."),
}


@dataclass(frozen=True)
class Options:
    """What is left for the store to do about a URL's options.

    Attributes:
        pooled: The URL says that it names a transaction pooler.
        arguments: Further arguments for `asyncpg.connect`.
    """

    pooled: bool
    arguments: dict[str, Any]


def take_options(endpoint: Endpoint) -> Options:
    """Leave only what asyncpg or the server understands in the URL.

    Raises:
        InvalidInput: An option cannot be honoured.
    """
    options = endpoint.options
    for name, synonym in _SYNONYMS.items():
        if (value := options.pop(name, "0")) != "0":  # 0 is libpq's "no limit"
            options.setdefault(synonym, value)
    endpoint.timeout = endpoint.take_number("timeout") or endpoint.timeout
    for name in _NEEDLESS:
        options.pop(name, None)
    for name, (harmless, remedy) in _LIMITED.items():
        if (value := options.pop(name, "")) and value not in harmless:
            raise InvalidInput(
                f"{name}={value} in {endpoint.name} cannot be honoured: asyncpg lacks it. {remedy}"
            )
    if value := options.pop("ssl", ""):
        modes = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
        options.setdefault("sslmode", modes.get(value.lower(), value))
    arguments = {}
    if options.get("sslrootcert") == "system":  # As in libpq, it implies sslmode=verify-full.
        del options["sslrootcert"]
        arguments["ssl"] = context = ssl.create_default_context()
        if certificate := options.get("sslcert"):
            context.load_cert_chain(certificate, options.get("sslkey"), options.get("sslpassword"))
    return Options(options.pop("pgbouncer", "").lower() in ("true", "1"), arguments)
