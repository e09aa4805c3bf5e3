"""The metrics of leases, commits, sweeps and waits."""

import asyncio

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.kit import Process, Shop, agent_of, on_entry
from turnlog import Conflict, StoreError
from turnlog.observe import OpenTelemetry
from turnlog.testing import call


@pytest.fixture
def measured():
    """The latest point of each metric, by name."""
    reader = InMemoryMetricReader()
    provider = MeterProvider(metric_readers=[reader])
    for _ in range(2):  # as two agents would
        OpenTelemetry(meter_provider=provider)
    yield lambda: {
        metric.name: metric.data.data_points[-1]
        for resource in reader.get_metrics_data().resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
    }
    provider.shutdown()


async def test_each_commit_is_timed_once(measured):
    store = Process()
    await agent_of(call("lookup"), "Done.", tools=Shop().tools, store=store).run("Where?")
    points = measured()
    commits = [batch for batch in store.appends if batch.log_id == store.appends[0].log_id]
    assert points["turnlog.commit.duration"].count == len(commits) == 4
    assert "turnlog.lease.losses" not in points


async def test_a_lost_lease_is_counted_once(measured):
    def fenced(batch):
        raise Conflict("another writer has the lease")

    with pytest.raises(StoreError):
        await agent_of("Done.", store=Process(fault=fenced)).run("Hello")
    assert measured()["turnlog.lease.losses"].value == 1


async def test_a_sweep_tells_its_lag_and_the_age_of_waits(measured):
    shop, dying = Shop(), Process(fault=on_entry("began", "die_after"))
    agent = agent_of(call("refund", cents=5), "Back.", tools=shop.tools, store=dying.shared)
    await agent.run("Refund me")
    with pytest.raises(StoreError):
        await agent_of(call("lookup"), tools=shop.tools, store=dying).run("Hello")
    await asyncio.sleep(0.05)
    assert len(await agent.recover()) == 1
    points = measured()
    assert (points["turnlog.sweep.lag"].count, points["turnlog.waiting.sessions"].value) == (1, 1)
    assert 0.05 <= points["turnlog.sweep.lag"].sum < 180
    assert 0.05 <= points["turnlog.waiting.age"].value < 180
