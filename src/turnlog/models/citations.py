"""Providers' many forms of citation, read as `Source`."""

from collections.abc import Iterator
from typing import Any

from turnlog.session.messages import Source

# Keys under which a citation, or a list of them, is nested.
_WRAPPERS = (
    "url_citation",
    "web",
    "maps",
    "retrievedContext",
    "groundingChunks",
    "citationSources",
    "citations",
)
_TEXTS = ("cited_text", "text", "content", "snippet")
_TITLES = ("title", "document_title", "filename")
_URLS = ("url", "uri", "link", "source")


def sources_in(cited: object) -> Iterator[Source]:
    """The sources in a citation, or in a list of them. What has no known form is passed over."""
    if isinstance(cited, list):
        for item in cited:
            yield from sources_in(item)
    elif isinstance(cited, str) and cited.startswith(("https://", "http://")):
        yield Source(url=cited)
    elif isinstance(cited, dict):
        if nested := [cited[key] for key in _WRAPPERS if key in cited]:
            yield from sources_in(nested)
        elif (source := _source(cited)) != Source():
            yield source


def _source(cited: dict[str, Any]) -> Source:
    match cited:  # Bedrock's forms
        case {"location": {"web": {"url": url}}}:
            cited = cited | {"url": url}
    match cited:
        case {"sourceContent": [*parts]}:
            quoted = (part.get("text") for part in parts if isinstance(part, dict))
            cited = cited | {"text": "".join(text for text in quoted if isinstance(text, str))}
    text, title, url = (_first_text(cited, keys) for keys in (_TEXTS, _TITLES, _URLS))
    # A front end will make a link of it, and a web page may have chosen it.
    is_link = url and url.lower().startswith(("https://", "http://", "gs://", "s3://"))
    return Source(text or "", title, url if is_link else None)


def _first_text(cited: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((value for key in keys if isinstance(value := cited.get(key), str) and value), None)
