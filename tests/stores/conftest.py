"""Fixtures for the stores' tests: more kinds of deployment, and stores that close themselves."""

import pytest

from tests.servers import PgBouncer, RedisCluster, serve
from turnlog.stores import open_store


@pytest.fixture(scope="session")
def redis_cluster():
    yield from serve(RedisCluster())


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    yield from serve(PgBouncer(postgres_server))


@pytest.fixture
def cluster_url(redis_cluster):
    return redis_cluster.empty_store()


@pytest.fixture
def pgbouncer_url(pgbouncer):
    return pgbouncer.empty_store()


@pytest.fixture
async def connect():
    """`open_store`, for stores that are closed after the test."""
    stores = []

    def connect(url):
        stores.append(open_store(url))
        return stores[-1]

    yield connect
    for store in stores:
        await store.aclose()
