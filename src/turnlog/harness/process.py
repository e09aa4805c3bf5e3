"""Running a program within limits and with bounded output, and leaving none of it behind."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

WATCH_SECONDS = 0.1
DRAIN_SECONDS = 1.0  # for a pipe that a process outside the group still holds


class Ending(NamedTuple):
    """How a program ended. `code` is `None` if it was killed: for an `excess`, or out of time."""

    code: int | None
    output: str
    excess: str | None


class _Exit(asyncio.SubprocessProtocol):
    """Hears that the program has ended."""

    def __init__(self) -> None:
        self.exited = asyncio.Event()

    def process_exited(self) -> None:
        self.exited.set()


class _Capture(asyncio.Protocol):
    """Keeps the start and the end of the output."""

    def __init__(self, limit: int) -> None:
        self.drained = asyncio.Event()
        self._kept, self._half, self._dropped = bytearray(), limit // 2, 0

    def data_received(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + excess]
            self._dropped += excess

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes are left out here.]\n" if self._dropped else ""
        data = self._kept[: self._half] + gap.encode() + self._kept[self._half :]
        return data.decode(errors="replace")


async def run(
    words: list[str],
    folder: Path,
    env: dict[str, str],
    seconds: float,
    max_bytes: int,
    excess_of: Callable[[int], str | None],
) -> Ending:
    """Run a program with no input and no terminal. However it ends, its group is killed.

    `excess_of` is given its process id again and again, until it names a reason to end it.
    """
    # Our own pipe: uvloop would give the program a socket, on which `> /dev/stderr` fails.
    loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
    with open(writing, "wb", 0) as output:
        pipe, capture = await loop.connect_read_pipe(
            lambda: _Capture(max_bytes), os.fdopen(reading, "rb", 0)
        )
        transport, program = await loop.subprocess_exec(
            _Exit, *words, cwd=folder, env=env, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=output, stderr=output,
        )  # fmt: skip
    excess = None
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (excess or await _is_set_soon(program.exited)):
                    excess = await asyncio.to_thread(excess_of, transport.get_pid())
        code = transport.get_returncode()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(transport.get_pid(), signal.SIGKILL)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_SECONDS):
                    await program.exited.wait()
                    await capture.drained.wait()
        finally:
            transport.close()
            pipe.close()
    return Ending(code, capture.text(), excess)


async def _is_set_soon(event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(WATCH_SECONDS):
            await event.wait()
    return event.is_set()
