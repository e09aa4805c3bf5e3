"""The optional parts of a request that a provider may refuse by name, and how to do without."""

import re
from collections.abc import Callable
from typing import NamedTuple

from turnlog.errors import ModelError
from turnlog.models.hosts import Host, Levels

_Amend = Callable[[Host, str | None], Host]


class Refusal(NamedTuple):
    """A kind of refusal.

    Attributes:
        pattern: How a provider's message names it.
        remedy: What is done about it, for the log.
        amend: Gives the row of a model that refuses this, at a level of thinking.
    """

    pattern: str
    remedy: str
    amend: _Amend


def _not_when(attribute: str) -> _Amend:
    def amend(host: Host, level: str | None) -> Host:
        levels: Levels = getattr(host, attribute)
        return host.replace(**{attribute: tuple(other for other in levels if other != level)})

    return amend


def _field(name: str, pattern: str = "") -> Refusal:
    return Refusal(
        pattern or rf"\b{name}\b",
        f"{name} is left out",
        lambda host, _: host.replace(refused=(*host.refused, name)),
    )


def _limit_in(name: str, pattern: str) -> Refusal:
    remedy = f"the output limit is sent as {name}"
    return Refusal(pattern, remedy, lambda host, _: host.replace(limit_field=name))


def _tools_without_reasoning(host: Host, _: str | None) -> Host:
    return host.replace(tool_fields=host.tool_fields | {"reasoning_effort": "none"})


_REFUSES = re.compile(
    r"support|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed|enabled)|extra.(forb|inp)"
    r"|\bonly\b|mandatory|deprecated|cannot|must (be one of|alternate)|restricted to|不支持",
    re.IGNORECASE,
)
# The first row that a message names is the one that it is about.
_TABLE = (
    Refusal(
        r"tools with reasoning_effort.*none",
        "reasoning is off while there are tools; the Responses protocol allows both",
        _tools_without_reasoning,
    ),
    Refusal(
        r"roles must alternate|unexpected role 'user' after",
        "the user and the assistant take strict turns",
        lambda host, _: host.replace(alternates=True),
    ),
    _limit_in("max_completion_tokens", r"\bmax_tokens\b.*\bmax_completion_tokens\b"),
    _limit_in("max_tokens", r"\bmax_completion_tokens\b(?!.*(too large|at most))"),
    Refusal(r"\btemperature\b", "temperature is left out", _not_when("samples_when")),
    Refusal(r"tool_?choice", "calls are not forced", _not_when("forces_when")),
    _field("stream_options"),
    _field("parallel_tool_calls"),
    _field("tool_stream"),
    _field("eager_input_streaming"),
    _field("cache_control", r"cache_control|cachePoint|prompt caching"),
    _field("include", r"encrypted content is not supported|['\"`]include['\"`]"),
    _field("summary", r"reasoning.summar"),
    _field("status", r"the status field"),
    _field("includeServerSideToolInvocations", r"server_?side_?tool|context circulation"),
    Refusal(
        # A complaint about one session's stored thinking says nothing of the setting.
        r"^(?!.*(messages[.\[]|input\[|signature|\bblock|reasoning_content|\bitem\b))"
        r".*(reasoning|thinking|\beffort|output_config|chat_template_kwargs)",
        "that level of thinking is left to the model",
        _not_when("thinks_when"),
    ),
)


def refusal_in(error: ModelError) -> Refusal | None:
    """What an error says that the provider does not take, if a request can do without it."""
    said = error.message.partition(": ")[2]  # what comes before holds the model's name and address
    if error.kind != "bad_request" or error.status == 404 or not _REFUSES.search(said):
        return None
    return next((row for row in _TABLE if re.search(row.pattern, said, re.IGNORECASE)), None)
