"""The session API, and the OpenAPI document that is made from it."""

from functools import cache
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from turnlog.server.api import (
    acting,
    changes,
    feed,
    feedback,
    finding,
    inbox,
    indexing,
    inspecting,
    lasting,
    notes,
    privacy,
    reading,
    reporting,
    tools,
)
from turnlog.server.api.openapi import describe
from turnlog.server.errors import Json

OPERATIONS = (
    *finding.operations,
    *indexing.operations,
    *feed.operations,
    *reading.operations,
    *inspecting.operations,
    *acting.operations,
    *lasting.operations,
    *feedback.operations,
    *reporting.operations,
    *privacy.operations,
    *inbox.operations,
    *changes.operations,
    *notes.operations,
    *tools.operations,
)


async def document(request: Request) -> Response:
    """The OpenAPI document."""
    return Json({**_described(), "servers": [{"url": request.scope.get("root_path") or "/"}]})


@cache
def _described() -> dict[str, Any]:
    return describe(OPERATIONS)
