"""`ListTasks`: the caller's tasks, latest first, from as few logs as the page needs."""

import math
import re
from collections.abc import AsyncIterator

from turnlog import InvalidInput, Key, SessionInfo, Sessions, UnknownSession
from turnlog.server.a2a.request import ListParams
from turnlog.server.a2a.tasks import Task, Tasks
from turnlog.server.connection import Connection
from turnlog.server.service import Service
from turnlog.server.tail import began_at
from turnlog.server.wire import Json
from turnlog.session.labels import COPIED_BY

Rank = tuple[float, str]

_LAG_SECONDS = 2.0  # how far a session's row may be behind its log


async def list_tasks(params: ListParams, connection: Connection, service: Service) -> Json:
    """A page of tasks."""
    agent, user, size = service.agent, connection.caller.user, params.page_size
    view, before = service.view(connection.caller), _rank_in(params.page_token)
    since = params.status_timestamp_after.timestamp() if params.status_timestamp_after else None
    any_state = params.status == "TASK_STATE_UNSPECIFIED"
    page: list[Task] = []
    total = 0

    async def take(session: str) -> int:
        try:
            events = await agent.events(session, user=user)
            operator = (await agent.latest_turn(session, user=user)).operator
            beginning = await began_at(agent, Key(user, session), *events[:1])
        except UnknownSession:
            return 0
        tasks = [
            task
            for task in Tasks(session, view.during(operator), events, beginning).listed
            if (any_state or task.state == params.status) and task.at >= (since or 0)
        ]
        page.extend(task for task in tasks if _rank(task) < before)
        page[:] = sorted(page, key=_rank, reverse=True)[: size + 1]
        return len(tasks)

    async with connection.reading():
        if params.context_id:
            total = await take(params.context_id)
        else:
            async for info in _sessions(agent, user, since):
                is_older = len(page) > size and info.updated_at + _LAG_SECONDS < page[-1].at
                only_counts = is_older and any_state and since is None
                total += info.turns if only_counts else await take(info.session)
    shown = page[:size]
    return {
        "tasks": [t.json(params.history_length, artifacts=params.include_artifacts) for t in shown],
        "nextPageToken": f"{shown[-1].at!r}_{shown[-1].id}" if len(page) > size else "",
        "pageSize": size,
        "totalSize": total,
    }


async def _sessions(agent: Sessions, user: str, since: float | None) -> AsyncIterator[SessionInfo]:
    last, since = None, since and max(since - _LAG_SECONDS, 0)
    while page := await agent.sessions(user=user, since=since, without=COPIED_BY, after=last):
        for last in page:
            yield last


def _rank(task: Task) -> Rank:
    return task.at, task.id


def _rank_in(token: str) -> Rank:
    if not token:
        return math.inf, ""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)_(.+)", token):
        return float(found[1]), found[2]
    raise InvalidInput(f"The pageToken {token!r:.80} is not one that ListTasks gave.")
