"""A small disk of a round's own, in memory, so that filling it harms nothing else."""

import asyncio
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tests.servers import program

T = TypeVar("T")

SIZE = 512 * 2**20


async def on_a_small_disk(function: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """`await function(disk, *arguments)`, in a process that alone has the disk mounted."""
    with tempfile.TemporaryDirectory(prefix="turnlog-disk-") as folder:
        disk, message = Path(folder, "disk"), Path(folder, "message")
        disk.mkdir()
        os.chmod(folder, 0o755)  # Postgres runs as another user.
        message.write_bytes(pickle.dumps((function, disk, *arguments)))
        mounts = "--dev-bind", "/", "/", "--size", str(SIZE), "--tmpfs", disk
        process = await asyncio.create_subprocess_exec(
            *(program("bwrap"), "--die-with-parent", *mounts),
            *(sys.executable, "-m", "chaos.disk", message),
            cwd=Path(__file__).parents[1],
        )
        if await process.wait():
            raise RuntimeError(f"The round's process ended with status {process.returncode}.")
        outcome = pickle.loads(message.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@contextmanager
def filled(disk: Path) -> Iterator[None]:
    """Leave no space on the small disk until the block ends."""
    space = os.statvfs(disk)
    if not disk.is_mount() or space.f_blocks * space.f_frsize != SIZE:
        raise RuntimeError(f"{disk} is not a round's own disk.")
    with tempfile.TemporaryFile(dir=disk, buffering=0) as filler:
        with suppress(OSError):
            bulk = max(space.f_bavail * space.f_frsize - 2**25, 1)  # others write meanwhile
            os.posix_fallocate(filler.fileno(), 0, bulk)
            filler.seek(bulk)
        with suppress(OSError):
            while filler.write(bytes(2**16)):
                pass
        yield


if __name__ == "__main__":
    _message = Path(sys.argv[1])
    _function, *_arguments = pickle.loads(_message.read_bytes())
    try:
        _outcome = asyncio.run(_function(*_arguments))
    except Exception as error:
        error.add_note(traceback.format_exc())
        _outcome = error
    _message.write_bytes(pickle.dumps(_outcome))
