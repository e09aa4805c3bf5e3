"""Which proxy, if any, the environment names for an address."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from turnlog.errors import ModelError


def proxy_for(address: str) -> str | None:
    """The URL of the proxy for `address`, or `None` for a direct request."""
    from urllib.request import getproxies, proxy_bypass  # slow to import

    parts, proxies = urlsplit(address), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc):
        return None
    exemptions = proxies.get("no", "").lower().replace(",", " ").replace(";", " ").split()
    if any(_covers(exemption, parts.hostname or "") for exemption in exemptions):
        return None
    scheme, separator, _ = proxy.partition("://")
    if separator and scheme not in ("http", "https"):
        raise ModelError(
            f"A {scheme} proxy is not supported. Set {parts.scheme.upper()}_PROXY to an HTTP "
            f"proxy, or add {parts.hostname} to NO_PROXY.",
            retryable=False,
        )
    return proxy if separator else f"http://{proxy}"


def _covers(exemption: str, host: str) -> bool:
    """The forms in `NO_PROXY` that `urllib` does not read: networks, IPv6 and wildcards."""
    with suppress(ValueError):
        network = ipaddress.ip_network(exemption.strip("[]"), strict=False)
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host) in network
    return exemption == "*" or f".{host}".endswith("." + exemption.lstrip("*."))
