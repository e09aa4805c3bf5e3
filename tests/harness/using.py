"""Using the harness's tools as a model does: through a turn of a real agent."""

import pytest

from tests.kit import agent_of, results_of
from turnlog import Approve
from turnlog.harness import Shell
from turnlog.testing import call


async def use(piece, tool, /, *, user="default", store="memory://", approve=False, **args):
    """The result of one call."""
    async with agent_of(call(tool, **args), "Done.", middleware=[piece], store=store) as agent:
        turn = await agent.run("Go.", user=user)
        if approve:
            await agent.run(Approve(turn.pending[0].id), session=turn.session, user=user)
        [result] = await results_of(agent, turn.session, user=user)
    return result


async def output(piece, tool, /, **args):
    result = await use(piece, tool, **args)
    assert result.status == "ok", result
    return result.output


async def error(piece, tool, /, **args):
    result = await use(piece, tool, **args)
    assert result.status == "error", result
    return result.output


def sandboxed(workspace, **options):
    """A shell, or a skip where bubblewrap does not work."""
    shell = Shell(workspace, **options)
    if shell.problem:
        pytest.skip(shell.problem)
    return shell
