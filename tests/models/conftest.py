import os
import re

import pytest

from tests.models.mock import PROTOCOLS, MockProvider


@pytest.fixture(autouse=True)
def no_provider_variables(monkeypatch):
    for name in list(os.environ):
        if re.search(r"_(API_KEY|API_VERSION|AUTH_TOKEN|BASE_URL|ENDPOINT|PROXY)$", name.upper()):
            monkeypatch.delenv(name)


@pytest.fixture
def provider():
    with MockProvider() as provider:
        yield provider


@pytest.fixture
def pointed(provider, monkeypatch):
    """The provider, with every host's variables pointing at it."""
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    return provider


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
async def model(provider, protocol):
    model = provider.model(protocol)
    yield model
    await model.aclose()
