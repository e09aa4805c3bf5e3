"""Rules for the whole suite: no test touches the developer's store, and in CI none may skip."""

import logging
import os
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.kit import Shop
from tests.upgrade.release import RELEASE

pytest_plugins = ["tests.servers"]

# Property-based tests draw the same cases in every run, and a busy machine does not fail them.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever modules are loaded, and has no setting for that.
providers._get_local_constants = lambda: providers._local_constants


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
    # Or gRPC restarts its poller in each forked child, and may abort one that has yet to `exec`.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "false"


def pytest_unconfigure():
    logging.disable()  # or the workers that tests have killed would list what they owe, at exit


@pytest.fixture(autouse=True)
def private_default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNLOG_STORE", f"sqlite:///{tmp_path}/default.db")
    monkeypatch.delenv("TURNLOG_KEYS", raising=False)


@pytest.fixture
def shop():
    return Shop()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skips_in_ci((yield))


def fail_skips_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The source of 0.1, from this repository's history."""
    root = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
