"""OpenTelemetry spans and metrics. A span wraps the work, and the log says how it ended.

Content comes from the log as well, since until a commit a guard may still remove it. So a span may
stay open after its work is done, and is then ended at the time that the work did.
"""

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
from turnlog.observe import content, conventions, store_metrics
from turnlog.observe.conventions import Attributes

with needs_extra("otel"):
    from opentelemetry import metrics, trace

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@dataclass
class _Work:
    """A span, and the attributes that its duration is measured under.

    A call that `runs` when its run ends is in the background, and so `outlives` that.
    """

    span: trace.Span
    labels: Attributes
    began: int
    ended: int | None = None
    runs: bool = False
    outlives: bool = False


@dataclass
class _Trace:
    """One run: its span, and those that wait for the log.

    Attributes:
        request: The latest request of a step, and how its reply finished, until that is committed.
        calls: The calls that have yet to be settled.
    """

    run: _Work
    request: tuple[_Work, str] | None = None
    calls: dict[str, _Work] = field(default_factory=dict)


_trace: ContextVar[_Trace] = ContextVar("turnlog.trace")  # set for all that `on_agent` wraps


class OpenTelemetry(Middleware[Any]):
    """Traces runs, model requests and tool calls, those of sub-agents included.

    Args:
        content: Whether spans hold prompts, replies, arguments and results. By default only if
            `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT` asks for them in spans.
        tracer_provider: By default the global one.
        meter_provider: By default the global one.
    """

    in_subagents = ("on_agent", "on_model_call", "on_acting", "on_event", "on_finish")
    innermost = ("on_model_call", "on_acting")
    hold = None
    guards_input = False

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
        self._traces: dict[Context[Any], _Trace] = {}
        store_metrics.export_to(meter_provider)
        meter = metrics.get_meter("turnlog", __version__, meter_provider)
        self._histograms = {
            key: meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=ends)
            for key, (name, unit, about, ends) in conventions.HISTOGRAMS.items()
        }
        self._runs = meter.create_counter("turnlog.runs", "{run}", "Runs, by how they ended.")

    def __eq__(self, other: object) -> bool:
        """All are equal, so that a sub-agent with one of its own is not traced twice."""
        return isinstance(other, OpenTelemetry)

    def __hash__(self) -> int:
        return hash(OpenTelemetry)

    async def on_agent(
        self, ctx: Context[Any], inputs: Inputs, next: Next[Inputs, Result]
    ) -> Result:
        if ctx not in self._traces:  # a middleware further out may call its `next` twice
            labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": ctx.agent}
            self._traces[ctx] = _Trace(self._begin(ctx, ctx.agent, labels))
        _trace.set(current := self._traces[ctx])
        with _within(current.run):
            result = await next(inputs)
        if result is not None:  # a middleware further in may stop the turn instead
            current.run.span.set_attributes(conventions.ending_of(result))
        return result

    async def on_model_call(
        self, ctx: Context[Any], request: Request, next: Next[Request, Reply]
    ) -> Reply:
        labels = conventions.model_of(request)
        work = self._begin(ctx, labels["gen_ai.request.model"], labels, trace.SpanKind.CLIENT)
        work.span.set_attributes(conventions.settings_of(request))
        # A side request is never stored, and may be a guard's question about what it will remove.
        captures = self._captures(work) and request.purpose == "step" and ctx in self._traces
        if captures:
            work.span.set_attributes(content.of_request(ctx, request))
        try:
            with _within(work):
                reply = await next(request)
            self._measure(work, reply)
        except BaseException:
            self._end(work)
            raise
        if captures:
            self._end_request(current := self._traces[ctx])
            current.request = work, conventions.finish_of(reply)
        else:
            self._end(work)
        return reply

    async def on_acting(
        self, ctx: Context[Any], call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult:
        calls = _trace.get().calls  # a middleware further out may call its `next` twice
        work = calls[call.id] = calls.get(call.id) or self._begin_call(ctx, call.id, call.name)
        if self._captures(work):
            work.span.set_attributes(content.of_arguments(ctx, call))
        try:
            with _within(work):
                result = await next(call)
            if work.outlives:
                _note_status(work, result.status)
            return result
        finally:
            if work.outlives:
                self._end(work)

    def on_event(self, ctx: Context[Any], event: ev.Durable) -> None:
        if isinstance(event, ev.TurnFinished):
            ending = {"gen_ai.agent.name": ctx.agent, "turnlog.reason": event.result.reason}
            self._runs.add(1, ending)
        if (current := self._traces.get(ctx)) is None:
            return
        match event:
            case ev.MessageEvent(usage=usage) if usage and current.request:
                work, finish = current.request
                work.span.set_attributes(content.of_reply(ctx, event.message, finish))
                self._end_request(current)
            case ev.ToolResultEvent():
                self._settle(ctx, current, event)
            case ev.TurnFinished(result=result):
                current.run.span.set_attributes(conventions.ending_of(result))
                if self._captures(current.run) and result.text:
                    current.run.span.set_attributes(content.of_result(result))
            case _ if (facts := conventions.facts_of(event)) is not None:
                current.run.span.add_event(f"turnlog.{event.type}", facts)

    def on_finish(self, ctx: Context[Any]) -> None:
        if current := self._traces.pop(ctx, None):
            self._end_request(current)
            for call in current.calls.values():
                call.outlives = call.runs
                if not call.runs:  # it waits, or was cut off with the run
                    call.span.end(call.ended)
            current.run.ended = time.time_ns()
            self._end(current.run)

    def _captures(self, work: _Work) -> bool:
        return self._content and work.span.is_recording()

    def _measure(self, work: _Work, reply: Reply) -> None:
        if reply.response_model:
            work.labels["gen_ai.response.model"] = reply.response_model
        work.span.set_attributes(conventions.outcome_of(reply))
        usage = reply.usage
        for kind, count in ("input", usage.input_tokens), ("output", usage.output_tokens):
            self._histograms["tokens"].record(count, work.labels | {"gen_ai.token.type": kind})
        if reply.first_chunk is not None:
            self._histograms["first_chunk"].record(reply.first_chunk, work.labels)

    def _end_request(self, current: _Trace) -> None:
        if current.request:
            self._end(current.request[0])
            current.request = None

    def _settle(self, ctx: Context[Any], current: _Trace, event: ev.ToolResultEvent) -> None:
        work = current.calls.pop(event.id, None)
        if work is None:  # an answer, a stop or a deadline settled it, and nothing ran
            with trace.use_span(current.run.span):
                work = self._begin_call(ctx, event.id, event.name)
        _note_status(work, event.status)
        if self._captures(work):
            work.span.set_attributes(content.of_tool_result(ctx, event))
        self._end(work)

    def _begin_call(self, ctx: Context[Any], id: str, name: str) -> _Work:
        work = self._begin(ctx, name, conventions.tool_of(ctx.agent, name))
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
        work.span.end(work.ended)
        if work.ended:
            duration = self._histograms[work.labels["gen_ai.operation.name"]]
            duration.record(max(work.ended - work.began, 0) / 1e9, work.labels)


@contextmanager
def _within(work: _Work) -> Iterator[None]:
    """Make the span current. An error's text may quote content, so only its type is kept."""
    work.runs = True
    try:
        with trace.use_span(work.span, record_exception=False, set_status_on_exception=False):
            yield
    except Exception as error:
        _blame(work, error.kind if isinstance(error, ModelError) else type(error).__name__)
        raise
    finally:
        work.ended, work.runs = time.time_ns(), False


def _note_status(work: _Work, status: str) -> None:
    work.span.set_attribute("turnlog.tool.status", status)
    if status in ("error", "unknown"):
        _blame(work, f"tool_{status}")


def _blame(work: _Work, kind: str) -> None:
    work.labels["error.type"] = kind
    work.span.set_attribute("error.type", kind)
    work.span.set_status(trace.StatusCode.ERROR)
