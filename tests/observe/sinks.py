"""Where the observers' output goes in tests: a real HTTP receiver, and the SDK's own exporters."""

import json
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from turnlog.observe import OpenTelemetry


class Receiver:
    """Answers with each of `replies` (a status, or an async function), and then with 204."""

    def __init__(self, replies):
        self.replies, self.requests, self.events = list(replies), [], []

    async def handle(self, request):
        body = await request.read()
        self.requests.append((request.headers, body))
        reply = self.replies.pop(0) if self.replies else 204
        status = await reply(request) if callable(reply) else reply
        if status < 300:
            self.events += json.loads(body)["events"]
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]


@asynccontextmanager
async def receiving(*replies):
    receiver, app = Receiver(replies), web.Application()
    app.router.add_route("*", "/{path:.*}", receiver.handle)
    async with TestServer(app, host="127.0.0.1") as server:
        receiver.url = str(server.make_url("/hook?token=hunter2"))
        yield receiver


class Telemetry:
    def __init__(self):
        self._spans, self._metrics = InMemorySpanExporter(), InMemoryMetricReader()
        self._tracing, self._metering = TracerProvider(), MeterProvider([self._metrics])
        self._tracing.add_span_processor(SimpleSpanProcessor(self._spans))
        self.tracer = self._tracing.get_tracer("test")

    def middleware(self, **options):
        return OpenTelemetry(
            tracer_provider=self._tracing, meter_provider=self._metering, **options
        )

    def spans(self, prefix=""):
        found = [span for span in self._spans.get_finished_spans() if span.name.startswith(prefix)]
        return sorted(found, key=lambda span: span.start_time)

    def tree(self, parent=None):
        """The names of the spans, each followed by a list of its children if it has any."""
        names = []
        for span in self.spans():
            if (span.parent and span.parent.span_id) == parent:
                names += filter(None, [span.name, self.tree(span.context.span_id)])
        return names

    def points(self, name):
        [scope] = self._metrics.get_metrics_data().resource_metrics[0].scope_metrics
        return next(metric.data.data_points for metric in scope.metrics if metric.name == name)
