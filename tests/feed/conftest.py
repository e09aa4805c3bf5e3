"""Every kind of store that has a feed."""

import pytest

from tests.kit import Process
from tests.stores.conftest import cluster_url, pgbouncer, pgbouncer_url, redis_cluster  # noqa: F401
from turnlog.stores import Encrypted, open_store


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Redis keeps its index in .turnlog/


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres", "six methods", "encrypted"])
async def store(request):
    kind = {"six methods": "memory", "encrypted": "sqlite"}.get(request.param, request.param)
    opened = open_store(request.getfixturevalue(f"{kind}_url"))
    if request.param == "encrypted":
        opened = Encrypted(opened, keys=[bytes(range(32))])
    yield Process(opened) if request.param == "six methods" else opened
    await opened.aclose()
