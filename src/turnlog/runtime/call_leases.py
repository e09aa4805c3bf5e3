"""The lease of a call, or of a named run, that is outside any turn. It shows that it still runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from turnlog.errors import SessionBusy
from turnlog.log.lease import RETRY_SECONDS, Lease, is_held_here
from turnlog.log.logs import Logs
from turnlog.stores.protocol import Key

_USER = "\0call"  # calls' ids are unique across users
_ASKER = "asker"  # one owner for all who only ask, so that none takes another for a worker

# The calls whose bodies run on in this process, with the leases that are kept for them so far.
lingering: dict[str, list[Lease]] = {}


async def acquire(logs: Logs, call_id: str, patience: float) -> Lease | None:
    """The call's lease, unless someone keeps it for `patience` seconds."""
    lease = Lease(logs.unscoped.store, Key(_USER, call_id), logs.lease_seconds)
    try:
        await lease.acquire(patience)
    except BaseException as error:
        await lease.release(store_failed=True)
        if not isinstance(error, SessionBusy):
            raise
        return None
    return lease


async def release(call_id: str, lease: Lease) -> None:
    """Give up a call's lease: now, or once its body has ended if that lingers."""
    if call_id in lingering:
        lingering[call_id].append(lease)
    else:
        await lease.release()


@asynccontextmanager
async def holding(logs: Logs, name: str | None) -> AsyncIterator[None]:
    """For the block, `is_running` is true of this name, if there is one."""
    lease = await acquire(logs, name, 0) if name else None
    try:
        yield
    finally:
        if lease:
            await lease.release()


def runs_here(logs: Logs, call_id: str) -> bool:
    """Whether this process has the call's lease, or runs its body all the same."""
    return call_id in lingering or is_held_here(logs.unscoped.store, Key(_USER, call_id))


async def is_running(logs: Logs, call_id: str) -> bool:
    """Whether a live worker, in any process, still runs the call's body."""
    store, key = logs.unscoped.store, Key(_USER, call_id)
    if runs_here(logs, call_id) or not await store.lease(key, _ASKER, RETRY_SECONDS):
        return True
    await store.renew(key, _ASKER, 0)
    return False
