"""A Temporal worker for one agent."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker

from turnlog.agent import Agent
from turnlog.temporal.activity import Turns
from turnlog.temporal.erasing import delete_workflow
from turnlog.temporal.orders import queue_of
from turnlog.temporal.workflow import SessionWorkflow


@asynccontextmanager
async def running_worker(
    agent: Agent[Any, Any],
    client: Client,
    *,
    task_queue: str | None = None,
    concurrency: int = 100,
    grace_seconds: float = 30.0,
) -> AsyncIterator[Worker]:
    """Run the agent's turns for as long as the block lasts, and then close the agent.

    Args:
        agent: The agent whose turns it runs.
        client: A connected Temporal client.
        task_queue: By default `turnlog-` and the agent's name.
        concurrency: The most turns at once.
        grace_seconds: How long running turns and background calls get to end after the block.
            Those that take longer are not cancelled: another worker takes them over.

    Yields:
        Temporal's worker, which is running.
    """
    worker = Worker(
        client,
        task_queue=task_queue or queue_of(agent.name),
        workflows=[SessionWorkflow],
        activities=[Turns(agent).carry_out],
        max_concurrent_activities=concurrency,
        graceful_shutdown_timeout=timedelta(seconds=grace_seconds),
        # The next workflow task waits this long for a dead worker before another may take it.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
    )
    erase = partial(delete_workflow, client, worker.task_queue)
    agent._erasers, deadline = [*agent._erasers, erase], 0.0
    try:
        async with worker:
            try:
                yield worker
            finally:
                deadline = time.monotonic() + grace_seconds
    finally:
        agent._erasers = [each for each in agent._erasers if each is not erase]
        await agent.aclose(timeout=max(deadline - time.monotonic(), 0))
