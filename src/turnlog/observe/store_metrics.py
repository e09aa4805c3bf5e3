"""OpenTelemetry metrics of leases, commits, sweeps and waits, for the whole process."""

from collections.abc import Callable

from turnlog import __version__, vitals
from turnlog.errors import needs_extra

with needs_extra("otel"):
    from opentelemetry import metrics

_COMMIT_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]
_LAG_SECONDS = [1, 2.5, 5, 10, 15, 30, 60, 120, 300, 900, 3600]


def export_to(provider: metrics.MeterProvider | None) -> None:
    """Report to this provider, or to the global one. Asking twice counts nothing twice."""
    is_global = provider is None or provider is metrics.get_meter_provider()
    owner = metrics if is_global else provider
    if id(owner) in vitals.sinks:
        return
    meter = metrics.get_meter("turnlog", __version__, provider)
    instruments: dict[vitals.Vital, Callable[[float], object]] = {
        "lease_lost": meter.create_counter(
            "turnlog.lease.losses", "{lease}", "Writers that found their session taken over."
        ).add,
        "commit_seconds": meter.create_histogram(
            "turnlog.commit.duration",
            "s",
            "How long an append took, with its retries.",
            explicit_bucket_boundaries_advisory=_COMMIT_SECONDS,
        ).record,
        "sweep_lag": meter.create_histogram(
            "turnlog.sweep.lag",
            "s",
            "From a wait's deadline, or a dead turn's last write, until a sweep took it up.",
            explicit_bucket_boundaries_advisory=_LAG_SECONDS,
        ).record,
        "waiting": meter.create_gauge(
            "turnlog.waiting.sessions", "{session}", "The sessions that wait for an answer."
        ).set,
        "oldest_wait": meter.create_gauge(
            "turnlog.waiting.age", "s", "The longest that one of them has waited with no write."
        ).set,
    }
    vitals.add_sink(owner, lambda vital, value: instruments[vital](value))
