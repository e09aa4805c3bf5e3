"""The client scenarios of `@modelcontextprotocol/conformance`, with an agent as the client.

The suite starts a process for each scenario, all at once. Each is only `scenario.py`, which hands
its scenario to this process, where the SDK is already imported.
"""

import asyncio
import json
import shlex
import sys
import time
from pathlib import Path

import httpx2
import jwt
import pytest
from mcp.client import oauth

from tests.mcp.shops import agent_with, browse, use
from turnlog.tools.mcp import MCPServer, MCPUnavailable

CACHE = Path(__file__).parents[2] / ".cache"
NODE = CACHE / "node/bin/node"
SUITE = CACHE / "conformance/node_modules/@modelcontextprotocol/conformance/dist/index.js"

ARGUMENTS = {"add_numbers": {"a": 2, "b": 40}}
# These servers lack what the SDK asks for by default: the `iss` parameter, and a matching issuer.
LENIENT = {
    "auth/basic-cimd": {"allow_fixed_redirect_uri": True},
    "auth/2025-03-26-oauth-metadata-backcompat": {"skip_issuer_metadata_validation": True},
}


async def auth_for(scenario, url, given):
    """What an application would pass as `auth=`, with the credentials that the scenario gives."""
    if not scenario.startswith("auth/"):
        return None
    settings = dict(LENIENT.get(scenario, {}))
    if "client_id" in given:
        discovery = await oauth.BrowserAuth("turnlog").for_server(url).discover()
        settings["client"] = oauth.RegisteredClient(
            issuer=discovery.authorization_server.issuer,
            client_id=given["client_id"],
            client_secret=given.get("client_secret"),
            assertion_provider=signer(given) if "private_key_pem" in given else None,
        )
    if "client-credentials" in scenario:
        settings |= {"grant": oauth.client_credentials, "scopes": []}
    if "cross-app-access" in scenario:
        settings |= {"grant": oauth.jwt_bearer(exchanger(given)), "scopes": []}
    return oauth.BrowserAuth(
        "turnlog",
        open_url=browse,
        client_metadata_url="https://conformance-test.local/client-metadata.json",  # only an id
        server_settings={url: oauth.ServerSettings(**settings)},
    )


def signer(given):
    async def sign(audience):
        client = given["client_id"]
        claims = {"iss": client, "sub": client, "aud": audience, "exp": int(time.time()) + 300}
        return jwt.encode(claims, given["private_key_pem"], given["signing_algorithm"])

    return sign


def exchanger(given):
    async def exchange(grant):
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": given["idp_id_token"],
            "client_id": given["idp_client_id"],
            "audience": grant.issuer,
            "resource": grant.resource,
        }
        async with httpx2.AsyncClient() as http:
            return (await http.post(given["idp_token_endpoint"], data=form)).json()["access_token"]

    return exchange


async def call_every_tool(scenario, url, given):
    server = MCPServer("suite", url=url, auth=await auth_for(scenario, url, given), prefix="")
    async with agent_with(server) as agent:
        names = [each.name for each in await server.tools()]
        return [(await use(agent, name, **ARGUMENTS.get(name, {}))).status for name in names]


def is_broken(check):
    """A client must not reconnect early. How much later it does so measures the machine's load."""
    if check["id"] == "client-sse-retry-timing" and "tooEarly" in check["details"]:
        return check["details"]["tooEarly"]
    return check["status"] not in ("SUCCESS", "INFO")


async def test_the_client_scenarios(tmp_path):
    if not (NODE.exists() and SUITE.exists()):
        pytest.skip("Node 22 or the conformance suite is not installed; `.ci/run` installs them")
    outcomes = {}

    async def play(reader, writer):
        scenario, url, given = json.loads(await reader.readline())
        try:
            outcomes[scenario] = await call_every_tool(scenario, url, given)
        except MCPUnavailable as error:
            outcomes[scenario] = str(error)
        finally:
            writer.close()

    async with await asyncio.start_server(play, "127.0.0.1", 0) as listener:
        port = listener.sockets[0].getsockname()[1]
        client = [sys.executable, "-IS", str(Path(__file__).with_name("scenario.py")), str(port)]
        suite = await asyncio.create_subprocess_exec(
            *(NODE, SUITE, "client", "--suite", "all", "--command", shlex.join(client)),
            *("--timeout", "120000", "--output-dir", "results"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            cwd=tmp_path,
        )
        report, _ = await suite.communicate()
    print(report.decode().partition("SUITE SUMMARY")[2], *outcomes.items(), sep="\n")
    results = list(tmp_path.glob("results/**/checks.json"))
    assert len(results) == len(outcomes) == 26
    checks = [check for file in results for check in json.loads(file.read_text())]
    assert [check for check in checks if is_broken(check)] == []
    assert outcomes.pop("initialize") == []
    assert "different resource" in outcomes.pop("auth/resource-mismatch")
    assert "did not grant the scopes" in outcomes.pop("auth/scope-retry-limit")
    assert list(outcomes.values()) == [["ok"]] * 23
