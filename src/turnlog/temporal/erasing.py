"""Deleting a session's workflow, whose history holds the session's inputs and results."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from turnlog.errors import TurnlogError
from turnlog.stores.protocol import Key
from turnlog.temporal import orders

LIST_SECONDS = 60.0
LOOK_AGAIN_SECONDS = 0.25


async def delete_workflow(client: Client, task_queue: str, key: Key) -> None:
    """End a session's workflow if it runs, and have Temporal delete each of its runs."""
    workflow_id = orders.workflow_id(task_queue, key.user, key.session)
    for run_id in await _runs(client, workflow_id):
        run = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=run)
        with _if_it_exists():
            await client.workflow_service.delete_workflow_execution(request, retry=True)


async def _runs(client: Client, workflow_id: str) -> list[str]:
    """The latest last. Only the list has the earlier runs, and it lags until it has the latest."""
    for _ in range(int(LIST_SECONDS / LOOK_AGAIN_SECONDS)):
        latest = None
        with _if_it_exists():
            latest = (await client.get_workflow_handle(workflow_id).describe()).run_id
        runs = [run.run_id async for run in client.list_workflows(f"WorkflowId = '{workflow_id}'")]
        if latest is None or latest in runs:
            return sorted(runs, key=lambda run_id: run_id == latest)
        await asyncio.sleep(LOOK_AGAIN_SECONDS)
    raise TurnlogError(f"Temporal does not list the workflow {workflow_id} yet. Try again later.")


@contextmanager
def _if_it_exists() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
