import os
import re

import pytest

from tests.models.mock import PROTOCOLS, MockProvider

VARIABLES = (
    r"_(API_KEY|API_VERSION|AUTH_TOKEN|BASE_URL|ENDPOINT|PROXY)$"
    r"|^(AWS|GOOGLE|GCE|CLOUD_ML|ANTHROPIC)_"
)


@pytest.fixture(autouse=True)
def no_provider_variables(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if re.search(VARIABLES, name.upper()):
            monkeypatch.delenv(name)
    # The clouds' SDKs must find neither the developer's credentials nor a metadata server.
    nowhere = str(tmp_path_factory.getbasetemp() / "nowhere")
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(name, nowhere)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", nowhere)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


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
