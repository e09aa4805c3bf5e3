"""OpenTelemetry spans and metrics. A span wraps the work, and the log says how it ended."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from turnlog import (
    Context,
    Inputs,
    Middleware,
    ModelError,
    Next,
    Reply,
    Request,
    Result,
    ToolResult,
    ToolUse,
    __version__,
)
from turnlog import events as ev
from turnlog.errors import needs_extra
from turnlog.observe import conventions
from turnlog.observe.conventions import Attributes

with needs_extra("otel"):
    from opentelemetry import metrics, trace

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@dataclass
class _Work:
    """A span, and the attributes that its duration is measured under."""

    span: trace.Span
    labels: Attributes
    began: int
    ended: int | None = None


@dataclass
class _Trace:
    """One run: its span, and those of the calls that the log has yet to settle."""

    run: _Work
    calls: dict[str, _Work] = field(default_factory=dict)


# A run has a task of its own, so this holds from `on_agent` to its last event and no further.
_trace: ContextVar[_Trace] = ContextVar("turnlog.trace")


class OpenTelemetry(Middleware[Any]):
    """Traces runs, model requests and tool calls, those of sub-agents included.

    Args:
        content: Whether spans hold prompts, replies, arguments and results. By default only if
            `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT` asks for them in spans.
        tracer_provider: By default the global one, as is `meter_provider`.
    """

    hold = None
    guards_input = False
    in_subagents = ("on_agent", "on_model_call", "on_acting", "on_event")

    def __init__(
        self,
        *,
        content: bool | None = None,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        asked = os.environ.get(CAPTURE, "").upper() in ("SPAN_ONLY", "SPAN_AND_EVENT")
        self._content = asked if content is None else content
        self._tracer = trace.get_tracer("turnlog", __version__, tracer_provider)
        meter = metrics.get_meter("turnlog", __version__, meter_provider)
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "How long a run, a model request or a tool call took.",
            explicit_bucket_boundaries_advisory=conventions.SECONDS,
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "The input and output tokens of a model request.",
            explicit_bucket_boundaries_advisory=conventions.TOKENS,
        )
        self._runs = meter.create_counter("turnlog.runs", "{run}", "Runs, by how they ended.")

    def __eq__(self, other: object) -> bool:
        """All are equal, so that a sub-agent with one of its own is not traced twice."""
        return isinstance(other, OpenTelemetry)

    def __hash__(self) -> int:
        return hash(OpenTelemetry)

    async def on_agent(
        self, ctx: Context[Any], inputs: Inputs, next: Next[Inputs, Result]
    ) -> Result:
        labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": ctx.agent}
        work = self._begin(ctx, ctx.agent, labels)
        _trace.set(current := _Trace(work))
        try:
            with _within(work):
                result = await next(inputs)
            work.span.set_attributes({"turnlog.turn": result.turn, "turnlog.reason": result.reason})
            return result
        finally:
            while current.calls:  # these wait, or were cut off with the run
                call = current.calls.popitem()[1]
                call.span.end(call.ended)
            self._end(work)

    async def on_model_call(
        self, ctx: Context[Any], request: Request, next: Next[Request, Reply]
    ) -> Reply:
        labels = conventions.model_of(request)
        work = self._begin(ctx, labels["gen_ai.request.model"], labels, trace.SpanKind.CLIENT)
        span = work.span
        span.set_attributes(conventions.settings_of(request))
        if content := self._content and span.is_recording():
            span.set_attributes(conventions.input_of(request))
        try:
            with _within(work):
                reply = await next(request)
            if reply is not None:  # a middleware further in may stop the turn instead
                span.set_attributes(conventions.outcome_of(reply))
                span.set_attributes(conventions.output_of(reply) if content else {})
                usage = reply.usage
                for kind, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                    self._tokens.record(count, labels | {"gen_ai.token.type": kind})
            return reply
        finally:
            self._end(work)

    async def on_acting(
        self, ctx: Context[Any], call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult:
        work = _trace.get().calls[call.id] = self._begin_call(ctx, call.id, call.name)
        if self._content:
            work.span.set_attribute("gen_ai.tool.call.arguments", conventions.as_text(call.args))
        with _within(work):
            return await next(call)

    def on_event(self, ctx: Context[Any], event: ev.Durable) -> None:
        if isinstance(event, ev.TurnFinished):
            ending = {"gen_ai.agent.name": ctx.agent, "turnlog.reason": event.result.reason}
            self._runs.add(1, ending)
        elif isinstance(event, ev.ToolResultEvent):
            self._settle(ctx, _trace.get(), event)

    def _settle(self, ctx: Context[Any], current: _Trace, event: ev.ToolResultEvent) -> None:
        work = current.calls.pop(event.id, None)
        if work is None:  # an answer, a stop or a deadline settled it, and nothing ran
            with trace.use_span(current.run.span):
                work = self._begin_call(ctx, event.id, event.name)
        work.span.set_attribute("turnlog.tool.status", event.status)
        if self._content and event.output is not None:
            work.span.set_attribute("gen_ai.tool.call.result", conventions.as_text(event.output))
        if event.status in ("error", "unknown"):
            _blame(work, f"tool_{event.status}")
        self._end(work)

    def _begin_call(self, ctx: Context[Any], id: str, name: str) -> _Work:
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        work = self._begin(ctx, name, labels)
        work.span.set_attribute("gen_ai.tool.call.id", id)
        return work

    def _begin(
        self,
        ctx: Context[Any],
        subject: str,
        labels: Attributes,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> _Work:
        name, now = f"{labels['gen_ai.operation.name']} {subject}", time.time_ns()
        attributes = labels | {"gen_ai.conversation.id": ctx.session}
        span = self._tracer.start_span(name, kind=kind, attributes=attributes, start_time=now)
        return _Work(span, labels.copy(), now)

    def _end(self, work: _Work) -> None:
        ended = work.ended or time.time_ns()
        work.span.end(ended)
        if work.ended:
            self._duration.record(max(ended - work.began, 0) / 1e9, work.labels)


@contextmanager
def _within(work: _Work) -> Iterator[None]:
    """Make the span current. An error's text may quote content, so only its type is kept."""
    try:
        with trace.use_span(work.span, record_exception=False, set_status_on_exception=False):
            yield
    except Exception as error:
        _blame(work, error.kind if isinstance(error, ModelError) else type(error).__name__)
        raise
    finally:
        work.ended = time.time_ns()


def _blame(work: _Work, kind: str) -> None:
    work.labels["error.type"] = kind
    work.span.set_attribute("error.type", kind)
    work.span.set_status(trace.StatusCode.ERROR)
