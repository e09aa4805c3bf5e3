"""Pydantic AI on DBOS: a workflow for each turn, whose steps load and save the conversation."""

import asyncio
import fcntl
import pickle
from contextlib import AsyncExitStack, suppress

import sqlalchemy
from dbos import DBOS, SetEnqueueOptions
from pydantic_ai import Conversation
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.runtimes import Heard, Runtime, Setup
from benchmarks.runtimes.durable import Answer, hear, make_agent, take_turn

CREATE = """
SELECT pg_advisory_xact_lock(1);
CREATE TABLE IF NOT EXISTS conversations (session text PRIMARY KEY, body bytea)
"""
LOAD = "SELECT body FROM conversations WHERE session = %s"
SAVE = """
INSERT INTO conversations VALUES (%s, %s) ON CONFLICT (session) DO UPDATE SET body = excluded.body
"""


def executor_id(setup: Setup, stack: AsyncExitStack) -> str:
    """The first name that no live process has. DBOS recovers a dead one's turns under its name."""
    for name in ("first", "second") if setup.desk else ():
        with suppress(BlockingIOError):
            claim = stack.enter_context((setup.desk.folder / name).open("w"))
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return name
    return "local"


async def drain() -> None:
    """This process may have taken the other's turn from the queue."""
    while await DBOS.list_workflows_async(status=["ENQUEUED", "PENDING"]):
        await asyncio.sleep(0.05)


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    engine = sqlalchemy.create_engine(setup.database.replace(":", "+psycopg:", 1), pool_size=20)
    stack.callback(engine.dispose)
    with engine.begin() as db:
        db.exec_driver_sql(CREATE)
    engine = engine.execution_options(isolation_level="AUTOCOMMIT")
    DBOS(
        config={
            "name": "support",
            "system_database_url": setup.database,
            "executor_id": executor_id(setup, stack),
            "application_version": "1",
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    stack.callback(DBOS.destroy, destroy_registry=True)
    agent = await make_agent(setup, stack, DBOS.step(), capabilities=[DBOSDurability()])

    def query(sql: str, *values: object) -> bytes | None:
        with engine.connect() as db:
            rows = db.exec_driver_sql(sql, values)
            return rows.scalar() if rows.returns_rows else None

    @DBOS.step()
    async def load(session: str) -> Conversation:
        body = await asyncio.to_thread(query, LOAD, session)
        return pickle.loads(body) if body else Conversation(conversation_id=session)

    @DBOS.workflow()
    async def turn(session: str, message: str | None) -> Answer:
        conversation, answer = await take_turn(agent, await load(session), message)
        # It is safe to repeat, so it need not be a step.
        await asyncio.to_thread(query, SAVE, session, pickle.dumps(conversation))
        return answer

    DBOS.launch()  # on this loop, so that queued workflows run on it too
    if setup.desk:
        queue = await DBOS.register_queue_async(
            "turns", partition_concurrency=1, polling_interval_sec=0.1
        )
        stack.push_async_callback(drain)

    async def say(session: str, message: str | None, heard: Heard) -> None:
        if not setup.desk:
            return hear(await turn(session, message), heard)
        with SetEnqueueOptions(queue_partition_key=session):
            handle = await queue.enqueue_async(turn, session, message)
        return hear(await handle.get_result(), heard)

    return Runtime(say, lambda session, heard: say(session, None, heard))
