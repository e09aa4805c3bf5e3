"""A turn keeps its set-up: what `run` was given holds for each later run of the same turn."""

from dataclasses import replace
from typing import Any

import msgspec

from turnlog.errors import InvalidAnswer, InvalidInput
from turnlog.models.protocol import Settings
from turnlog.runtime.config import RunRequest, Toolbox
from turnlog.session.answers import CANNOT_GO_ON
from turnlog.session.entries import Stopped, TurnSetup
from turnlog.tools.gates import Gate
from turnlog.tools.tool import Tool, Toolset

_OPTIONS = (
    "name",
    "external",
    "terminal",
    "alone",
    "stream",
    "expires_in",
    "version",
    "client",
    "background",
    "remind_after",
)


def setup_of(request: RunRequest) -> TurnSetup | None:
    """What the log keeps of a request's set-up, if it has any."""
    model, settings = request.model, request.settings
    if model is None and settings is None and request.deps is None and not request.tools:
        return None
    tools = [_stored(item) for item in request.tools]
    unstored = [_label(item) for item, kept in zip(request.tools, tools, strict=True) if not kept]
    unstored += ["deps="] if request.deps is not None else []
    unstored += ["model="] if not isinstance(model, str | None) else []
    return TurnSetup(
        model if isinstance(model, str) else None,
        None if settings is None else msgspec.to_builtins(settings, enc_hook=_refuse),
        tuple(filter(None, tools)),
        tuple(sorted(unstored)),
    )


def restored(request: RunRequest, setup: TurnSetup, own: Toolbox) -> RunRequest:
    """The request, with the turn's stored set-up wherever the caller gave nothing."""
    given = {item.name for item in request.tools if isinstance(item, Tool)} | own.tools.keys()
    tools = [_tool(stored) for stored in setup.tools if stored["name"] not in given]
    settings = request.settings
    if setup.settings is not None:
        stored = msgspec.convert(setup.settings, Settings)
        settings = stored | settings if settings else stored
    model = setup.model if request.model is None else request.model
    return replace(request, model=model, settings=settings, tools=[*request.tools, *tools])


def missing(request: RunRequest, setup: TurnSetup, own: Toolbox) -> list[str]:
    """What the turn was given that no log can hold, and that this caller has left out."""
    given = {_label(item) for item in (*request.tools, *own.tools.values())}
    given |= {f"{name}=" for name in ("deps", "model") if getattr(request, name) is not None}
    return [label for label in setup.unstored if label not in given]


def check_joins(request: RunRequest, turn: TurnSetup | None) -> None:
    """Refuse a message that would be held behind a wait, and then be read by another model."""
    if (own := setup_of(request)) and not own.fits(turn):
        raise InvalidInput(
            "This message has a model= or deps= that the waiting turn lacks, so it cannot be "
            'queued behind it. Answer the waits first, or use if_pending="cancel".'
        )


def refusal(labels: list[str]) -> InvalidAnswer:
    """The error for a caller who would continue a turn without these."""
    return InvalidAnswer(
        f"The turn needs all that it was begun with, but this run has {described(labels)}. Pass "
        "what is missing to `run` again, or set it on the Agent so that every process has it.",
        CANNOT_GO_ON,
    )


def stop_for(labels: list[str]) -> Stopped:
    """How work ends that cannot go on without these."""
    return Stopped("failed", f"its set-up is missing: {described(labels)}")


def described(labels: list[str]) -> str:
    return ", ".join(f"no {label}" for label in labels)


def _label(item: Tool | Toolset) -> str:
    return f"tool {item.name!r}" if isinstance(item, Tool) else f"{type(item).__qualname__} toolset"


def _stored(item: Tool | Toolset) -> dict[str, Any] | None:
    if not (isinstance(item, Tool) and item.external) or any(gate.when for gate in item.gates):
        return None
    options = {name: value for name in _OPTIONS if (value := getattr(item, name)) is not None}
    gates = [[gate.role, gate.reason, gate.expires_in, gate.remind_after] for gate in item.gates]
    return options | {
        "description": item.spec.description,
        "schema": item.spec.parameters,
        "approval": item.approval is True or gates,
    }


def _tool(stored: dict[str, Any]) -> Tool:
    options = dict(stored)
    if options["approval"] is not True:
        options["approval"] = [
            Gate(role, why, None, *times) for role, why, *times in stored["approval"]
        ]
    return Tool.from_schema(options.pop("schema"), **options)


def _refuse(value: object) -> None:
    raise InvalidInput(f"settings holds {value!r:.80}, which is not a JSON value.")
