"""The npm packages that `make test` installs, and clients made from them in a Node process."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PACKAGES = ROOT / ".cache" / "web"
NODE = shutil.which("node", path=f"{ROOT}/.cache/node/bin{os.pathsep}{os.environ['PATH']}")
NO_TELEMETRY = {"COPILOTKIT_TELEMETRY_DISABLED": "true", "DO_NOT_TRACK": "1"}


def require_packages():
    if not (NODE and (PACKAGES / "node_modules").exists()):
        pytest.skip("needs Node 22, and `make .cache/web/node_modules`")


class Remote:
    """A client in the driver. After each script, its attributes are what the client holds."""

    def __init__(self, driver, http):
        self._driver, self._http = driver, http

    async def open(self, kind, **options):
        self._number = await self._post(kind=kind, **options)
        return self

    async def do(self, script, value=None):
        vars(self).update(await self._post(client=self._number, script=script, value=value))
        return self

    async def _post(self, **order):
        async with self._http.post(self._driver, json=order) as response:
            assert response.ok, await response.text()
            return await response.json(content_type=None)
