"""Erasing a user deletes their sessions' workflows, whose history holds what they said."""

import asyncio

import pytest
from temporalio.service import RPCError, RPCStatusCode

from tests.kit import agent_of
from turnlog import Sessions
from turnlog.temporal import running_worker


async def exists(handle):
    try:
        await handle.describe()
    except RPCError as error:
        assert error.status == RPCStatusCode.NOT_FOUND
        return False
    return True


@pytest.mark.parametrize("by", ["worker", "client"])
async def test_every_run_of_their_workflows_is_deleted(client, remote, name, by):
    agent = agent_of(then="OK", name=name)

    async def latest_run(user):
        id = remote.workflow_id("s", user=user)
        run_id = (await client.get_workflow_handle(id).describe()).run_id
        return client.get_workflow_handle(id, run_id=run_id)

    async with running_worker(agent, client):
        runs = []
        for user in "bo", "ada", "ada":
            await remote.run("My card is 4111", session="s", user=user)
            runs.append(await latest_run(user))
            await runs[-1].result()
        await remote.schedule("Remind her", after=3600, session="s", user="ada")
        runs.append(await latest_run("ada"))
        await agent.run("Not on Temporal", user="ada")
        if by == "worker":
            assert await agent.erase_user("ada") == 2
        else:
            assert await remote.erase_user("ada", Sessions(agent.store)) == 2
        for run in runs[1:]:
            while await exists(run):  # Temporal deletes in the background, and tells nobody
                await asyncio.sleep(0.1)
        assert await exists(runs[0])
