"""Serves the console: the files beside this one, which hold no secret.

The script and the styles are built from the repository's `console/` folder.
"""

from hashlib import sha256
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".txt": "text/plain",
    ".svg": "image/svg+xml",
}

# Trusted Types make any use of innerHTML an error, so no text can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "x-dns-prefetch-control": "off",
    "cache-control": "no-cache",
}


def routes() -> list[Route]:
    """The page at `/`, and each of its files under `/console/`."""
    return [_route(file) for file in Path(__file__).parent.iterdir() if file.suffix in _TYPES]


def _route(file: Path) -> Route:
    content = file.read_bytes()
    headers = {**_HEADERS, "etag": f'"{sha256(content).hexdigest()[:32]}"'}

    async def respond(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[file.suffix])

    return Route("/" if file.name == "index.html" else f"/console/{file.name}", respond)
