"""Gemini and Claude on Google's Vertex AI."""

import asyncio
import threading
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import quote

from turnlog.errors import needs_extra
from turnlog.models import anthropic, gemini
from turnlog.models.counting import Counting
from turnlog.models.endpoint import Access, Endpoint, Key, Signer, first_set, misconfigured, obtain
from turnlog.models.protocol import Request
from turnlog.models.remote import RemoteModel
from turnlog.models.transcript import Item

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_PROJECT_VARIABLES = ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
_LOCATION_VARIABLES = ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")
_ADVICE = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."


@dataclass
class _GoogleAccess(Access):
    """Without a key, credentials come from google-auth, which blocks and so runs in a thread."""

    project: str | None = None
    location: str | None = None
    google: Any = field(default=None, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    async def prepare(self) -> None:
        self.project = self.project or first_set(_PROJECT_VARIABLES)[1]
        keyed = self.api_key is not None or first_set(self.host.key_variables)[1]
        if self.google is None and not keyed and self._trusts(self._base("")):
            await obtain(asyncio.to_thread(self._find_credentials), _ADVICE)

    def locate(self, name: str, path: str) -> Endpoint:
        project = self.project or getattr(self.google, "project_id", None)
        if project:
            path = f"/projects/{quote(project, ':')}/locations/{self._location()}{path}"
        elif self.google or callable(self.api_key):  # only an API key implies its project
            raise misconfigured(f"vertex needs a project. Set {_PROJECT_VARIABLES[0]}.")
        versioned = self._base(name).rstrip("/").endswith(("/v1", "/v1beta1"))
        return super().locate(name, path if versioned else f"/v1{path}")

    def named_url(self) -> str:
        location = self._location()
        host = {
            "global": "aiplatform",
            "us": "aiplatform.us.rep",
            "eu": "aiplatform.eu.rep",
        }.get(location, f"{location}-aiplatform")
        return super().named_url() or f"https://{host}.googleapis.com"

    def _location(self) -> str:
        location = self.location or first_set(_LOCATION_VARIABLES)[1] or "global"
        if not location.replace("-", "").isalnum():  # it becomes part of a host's name
            raise misconfigured(f"{location!r} is no location. Use one such as us-east5.")
        return location

    def _credentials(self, address: str) -> tuple[dict[str, str] | Signer, str]:
        return (self._token, _ADVICE) if self.google else super()._credentials(address)

    def _find_credentials(self) -> None:
        with needs_extra("vertex"):
            import google.auth

        with self._lock:
            if self.google is None:
                self.google, project = google.auth.default(scopes=_SCOPES)
                self.project = self.project or project

    async def _token(self, url: str, body: bytes) -> dict[str, str]:
        if not self.google.valid:
            await asyncio.to_thread(self._refresh)
        headers: dict[str, str] = {}
        self.google.apply(headers)
        return headers

    def _refresh(self) -> None:
        with needs_extra("vertex"):
            import requests  # noqa: F401
            from google.auth.credentials import with_scopes_if_required
            from google.auth.transport.requests import Request as Transport

        with self._lock:
            if not self.google.valid:
                scoped = with_scopes_if_required(self.google, _SCOPES)  # type: ignore[no-untyped-call]
                scoped.refresh(Transport())
                self.google = scoped


class _Vertex(RemoteModel[Any]):
    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        api_key: Key | None = None,
        *,
        project: str | None = None,
        location: str | None = None,
        credentials: Any = None,
        **options: Any,
    ) -> None:
        """A model on Vertex AI.

        Args:
            name: The model's name.
            base_url: By default the location's endpoint.
            api_key: An API key, in place of Google credentials.
            project: By default `GOOGLE_CLOUD_PROJECT`, or else the credentials' own.
            location: By default `GOOGLE_CLOUD_LOCATION`, or else `"global"`.
            credentials: From google-auth. By default, the application default credentials.
            **options: The other options of `RemoteModel`.
        """
        options.setdefault("provider", "vertex")
        super().__init__(name, base_url, api_key, **options)
        self._access = _GoogleAccess(
            **vars(self._access), project=project, location=location, google=credentials
        )


class _GeminiTranscript(gemini._Transcript):
    names_others_calls = False  # Vertex refuses an id, except from the models that make them


class VertexGemini(_Vertex, gemini.Gemini):
    """A Gemini model on Vertex AI. It needs the `vertex` extra, unless it has an API key."""

    _protocol = "VertexGemini"
    _transcript_type = _GeminiTranscript

    def _path(self) -> str:
        return f"/publishers/google/models/{quote(self.name, '@')}:streamGenerateContent?alt=sse"

    def _counting(self) -> Counting:
        path = f"/publishers/google/models/{quote(self.name, '@')}:countTokens"
        return Counting(path, gemini.COUNTED)


class VertexClaude(_Vertex, anthropic.Anthropic):
    """A Claude model on Vertex AI. It needs the `vertex` extra. Prompt caching is on."""

    _protocol = "VertexClaude"
    _protocol_headers: ClassVar[dict[str, str]] = {}

    def _path(self) -> str:
        return f"/publishers/anthropic/models/{quote(self.name, '@')}:streamRawPredict"

    def _counting(self) -> Counting:
        path = "/publishers/anthropic/models/count-tokens:rawPredict"
        counted = (*anthropic.COUNTED, "anthropic_version")
        return Counting(path, counted, lambda fields: fields | {"model": self.name})

    def _fields(self, request: Request, transcript: Any) -> Item:
        vertex = {"model": None, "anthropic_version": "vertex-2023-10-16"}
        return super()._fields(request, transcript) | vertex
