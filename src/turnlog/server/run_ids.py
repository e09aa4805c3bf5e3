"""Cancelling a run by the id that its client gave it, from any replica.

A run that writes its session knows a cancel with its name when it finds one in the inbox. One that
waits for another's turn, or only shows it, holds a lease under that name. So a plain run stores
nothing for this, and a cancel for a run that has ended finds nobody.
"""

from hashlib import sha256
from typing import Any

from turnlog import Agent
from turnlog.runtime.call_leases import is_running
from turnlog.runtime.inputs import key_of
from turnlog.runtime.writer import deliver, post, send
from turnlog.server.access import Caller
from turnlog.session.commands import Cancel
from turnlog.session.entries import Stopped, decode
from turnlog.session.labels import tenant_id
from turnlog.session.text import to_json
from turnlog.stores.pages import read_range


def run_name(caller: Caller, session: str, id: str) -> str:
    """The name of a run, which no other caller can give."""
    return sha256(to_json([tenant_id(caller.scope or {}), caller.user, session, id])).hexdigest()


async def cancel_run(agent: Agent[Any, Any], caller: Caller, session: str, id: str) -> bool:
    """Cancel the turn that a run has or shows. Returns `False` if the run is found to be over."""
    logs, key, name = agent._logs, key_of(caller.user, session), run_name(caller, session, id)
    if await is_running(logs, name):
        return await agent.cancel(session, user=caller.user)
    if await deliver(logs, key):
        return False
    log = await logs.private_copy(key)
    cancel, version = Cancel(log.log_id, -1, run=name), log.state.version
    if log.state.turn.status != "running":  # its writer reads no inbox until the guards are done
        await post(logs, key, cancel)
        return bool(version or not logs.scope)  # a first run may be another tenant's
    await send(logs, key, cancel)
    since = map(decode, (await read_range(logs.store, key, version, 2**31)).entries)
    return any(type(entry) is Stopped and entry.reason == "cancelled" for entry in since)
