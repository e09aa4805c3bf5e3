"""A Temporal dev server, and a task queue and a store for each test."""

import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from temporalio.client import Client

from tests.servers import Server, program, serve
from turnlog.temporal import TemporalAgent

INSTALLED = Path(__file__).parents[2] / ".cache/temporal/bin"
SETTINGS = [
    "limit.historyCount.suggestContinueAsNew=60",
    "history.transferProcessorEnsureCloseBeforeDelete=false",  # which takes up to a minute
]


class TemporalServer(Server):
    def __init__(self):
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"

    def prepare(self):
        self.program = shutil.which("temporal", path=INSTALLED) or program("temporal")

    def command(self):
        where = ["--ip", "127.0.0.1", "--port", str(self.port)]
        settings = [f"--dynamic-config-value={setting}" for setting in SETTINGS]
        return [self.program, "server", "start-dev", "--headless", *where, *settings]

    def ready(self):
        ask = [self.program, "operator", "namespace", "describe", "-n", "default"]
        ask += ["--address", self.address]
        return super().ready() and subprocess.run(ask, capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def temporal_server():
    yield from serve(TemporalServer())


@pytest.fixture
async def client(temporal_server):
    return await Client.connect(temporal_server.address)


@pytest.fixture
def name():
    """An agent's name, and so a task queue, that no other test has."""
    return uuid.uuid4().hex


@pytest.fixture
def remote(client, name):
    return TemporalAgent(client, name, heartbeat_seconds=2)
