import os
import subprocess
from pathlib import Path

import pytest

from tests.server.web.node import NO_TELEMETRY, NODE, PACKAGES, require_packages


@pytest.fixture(scope="session")
def driver():
    require_packages()
    source = Path(__file__).with_name("driver.mjs").read_text()
    with subprocess.Popen(
        [NODE, "--input-type=module", "--eval", source],  # so that imports are found from `cwd`
        cwd=PACKAGES,
        env=os.environ | NO_TELEMETRY,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as node:
        yield f"http://127.0.0.1:{int(node.stdout.readline())}"
