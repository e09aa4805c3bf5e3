"""A store with no room left, which must still let its owner read and delete."""

import asyncio
import errno
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.servers import NotInstalled, RedisServer, program, serve
from turnlog import Sessions, StoreError

TEXT = "x" * 50_000


async def fill(sessions):
    """Add sessions until the store refuses. Returns how many it took."""
    for number in range(1000):
        try:
            await sessions.append(TEXT, session=str(number))
        except StoreError:
            return number
    raise AssertionError("the store never filled up")


async def make_room(sessions, count):
    assert count > 10
    assert TEXT.encode() in await sessions.export("0")
    await sessions.delete("0")
    assert await sessions.prune(0) == count - 1
    await sessions.append(TEXT, session="again")


@pytest.fixture
def server():
    yield from serve(RedisServer())


async def test_redis_at_its_maxmemory(server):
    async with Sessions(server.url, store_retry_seconds=0) as sessions:
        for number in range(40):
            await sessions.append(TEXT, session=str(number))
        used = int(server.cli("INFO", "memory").split("used_memory:")[1].split()[0])
        server.cli("CONFIG", "SET", "maxmemory", used - 500_000)
        with pytest.raises(StoreError, match="maxmemory"):
            await sessions.append(TEXT, session="more")
        await make_room(sessions, 40)


async def on_a_small_disk(folder, filler):
    sessions = Sessions(f"sqlite:///{folder}/sessions.db", store_retry_seconds=0)
    if filler == "turnlog":
        count = await fill(sessions)
    else:
        for number in range(count := 20):
            await sessions.append(TEXT, session=str(number))
        await sessions.aclose()
    with suppress(OSError), Path(folder, "other").open("wb", buffering=0) as other:
        for _ in range(4096):
            other.write(bytes(4096))
    if os.statvfs(folder).f_bavail:
        raise OSError(errno.EINVAL, "the disk is not full")
    await make_room(sessions, count)


@pytest.mark.parametrize("filler", ["turnlog", "another program"])
def test_sqlite_on_a_full_disk(tmp_path, filler):
    try:
        small_disk = [program("bwrap"), "--dev-bind", "/", "/", "--size", str(2**23), "--tmpfs"]
    except NotInstalled as missing:
        pytest.skip(str(missing))
    command = [*small_disk, tmp_path, sys.executable, "-m", "tests.stores.test_full"]
    done = subprocess.run(
        [*command, tmp_path, filler], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    asyncio.run(on_a_small_disk(*sys.argv[1:]))
