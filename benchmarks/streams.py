"""Many open AG-UI streams on one process: `python -m benchmarks.streams`. It needs Linux."""

import argparse
import asyncio
import json
import multiprocessing
import re
import resource
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from benchmarks import page
from benchmarks.processes import scratch
from turnlog import Agent, Context, Model, Reply, Request, ToolCall, tool
from turnlog.models.protocol import Deltas
from turnlog.server import create_app

STREAMS = 1000
RATES = (2, 5, 10)  # tokens a second, on each stream
SECONDS = 5
FLOODS = (20_000, 200_000)  # reports of 1 kB
LONG_REPLY = 200_000  # tokens

_STAMP = re.compile(rb"<(\d+\.\d+)>")


class Source(Model):
    """Does what the user's message says. A paced token is the time at which it was due."""

    id = "benchmark:source"

    def __init__(self) -> None:
        self._together = asyncio.Barrier(STREAMS)

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        kind, count = request.messages[-1].text.split()
        if kind == "flood":
            return Reply((ToolCall(deltas.call("flood"), "flood", f'{{"count": {count}}}'),))
        said = []
        tokens = self._paced(int(count)) if kind == "paced" else self._fast(int(count))
        async for token in tokens:
            deltas.text(token)
            said.append(token)
        return Reply.of("".join(said))

    async def _paced(self, rate: int):
        place = await self._together.wait()
        start = time.monotonic() + 0.5 + place / STREAMS / rate
        for n in range(rate * SECONDS):
            due = start + n / rate
            await asyncio.sleep(due - time.monotonic())
            yield f"<{due:.6f}>"
        await self._together.wait()  # so that no token waits behind the end of another turn

    async def _fast(self, count: int):
        for n in range(count):
            yield f" {n}"
            await asyncio.sleep(0)


@tool(terminal=True)
async def flood(ctx: Context, count: int) -> str:
    """Report progress as fast as possible."""
    for n in range(count):
        ctx.progress(f"{n:1000}")
        await asyncio.sleep(0)
    return "done"


def serve(listener: socket.socket, directory: Path) -> None:
    """The server's process."""
    agent = Agent(Source(), tools=[flood], store=f"sqlite:///{directory}/streams.db")
    config = uvicorn.Config(create_app(agent), log_level="warning", ws="none", backlog=2 * STREAMS)
    uvicorn.Server(config).run([listener])


class Server:
    """A server process, as the benchmark reaches and measures it."""

    def __init__(self, pid: int, port: int) -> None:
        self._pid, self._port = pid, port

    def kilobytes(self, field: str) -> int:
        """`VmRSS`, its memory now, or `VmHWM`, the most that it has had."""
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1])

    async def warm(self) -> int:
        """Run each kind of turn once. Returns the memory after that."""
        for text in ("fast 10", "flood 10"):
            await drain(await self.ask(f"warm {text}", text))
        return self.kilobytes("VmRSS")

    async def ask(self, thread: str, text: str) -> socket.socket:
        """Begin a run, and read nothing of it."""
        message = {"id": "1", "role": "user", "content": text}
        body = json.dumps({"threadId": thread, "runId": "1", "messages": [message]})
        head = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        return await self._send("POST /agui", f"{head}\r\n{body}")

    async def idle(self, thread: str) -> None:
        """Wait until the thread's turn is over."""
        while True:
            connection = await self._send("GET /api/sessions?status=idle", "\r\n")
            if f'"session":"{thread}"'.encode() in await read_all(connection):
                return
            await asyncio.sleep(0.1)

    async def _send(self, line: str, rest: str) -> socket.socket:
        loop, connection = asyncio.get_running_loop(), socket.socket()
        connection.setblocking(False)
        await loop.sock_connect(connection, ("127.0.0.1", self._port))
        head = f"{line} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nConnection: close\r\n"
        await loop.sock_sendall(connection, (head + rest).encode())
        return connection


@contextmanager
def server() -> Iterator[Server]:
    """A fresh server on SQLite."""
    with scratch() as directory, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=serve, args=(listener, directory))
        process.start()
        try:
            yield Server(process.pid, listener.getsockname()[1])
        finally:
            process.kill()
            process.join()


async def read_all(connection: socket.socket, delays: list[float] | None = None) -> bytes:
    """Read a response, and note how late each paced token is. Returns its end."""
    reader, writer = await asyncio.open_connection(sock=connection)
    end = b""
    while data := await reader.read(2**16):
        now, end = time.monotonic(), end[-2000:] + data
        if delays is not None:
            delays += [now - float(due) for due in _STAMP.findall(data)]
    writer.close()
    await writer.wait_closed()
    return end


async def drain(connection: socket.socket, delays: list[float] | None = None) -> None:
    """Read a run, which has to succeed."""
    if b"RUN_FINISHED" not in (end := await read_all(connection, delays)):
        raise RuntimeError(f"A run did not finish: {end[-300:]!r}")


async def crowd(rate: int) -> list[str]:
    """A row for all the streams at this rate."""
    with server() as running:
        before, delays = await running.warm(), []
        connections = [await running.ask(str(n), f"paced {rate}") for n in range(STREAMS)]
        await asyncio.gather(*(drain(connection, delays) for connection in connections))
        each = (running.kilobytes("VmHWM") - before) / STREAMS
    if len(delays) != (sent := STREAMS * rate * SECONDS):
        raise RuntimeError(f"{len(delays):,} of {sent:,} tokens arrived.")
    cuts = statistics.quantiles(delays, n=100)
    times = [f"{page.number(1000 * delay)} ms" for delay in (cuts[49], cuts[98])]
    return [f"{rate * STREAMS:,}", f"{page.number(each)} kB", *times]


async def growth(text: str, *, stalled: bool) -> str:
    """How much the server grows during one run."""
    with server() as running:
        before = await running.warm()
        connection = await running.ask("one", text)
        if stalled:
            await running.idle("one")
        await drain(connection)
        return f"{page.number((running.kilobytes('VmHWM') - before) / 1024)} MB"


async def measure() -> str:
    """Both tables."""
    head = [
        "Tokens a second, all streams",
        "Memory for each stream",
        "Median delay",
        "99th percentile",
    ]
    crowds = page.table(head, [await crowd(rate) for rate in RATES])
    rows = [
        [f"{n:,} progress reports of 1 kB", "", await growth(f"flood {n}", stalled=True)]
        for n in FLOODS
    ]
    both = [await growth(f"fast {LONG_REPLY}", stalled=stalled) for stalled in (False, True)]
    rows.append([f"A reply of {LONG_REPLY:,} tokens", *both])
    stalls = page.table(["The server's growth during", "Reader keeps up", "Reader stalls"], rows)
    return f"{crowds}\n\n{stalls}\n\n{page.machine()}"


def main() -> None:
    """Measure, print the tables, and put them in the manual."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--print-only", action="store_true", help="leave the manual as it is")
    print_only = parser.parse_args().print_only
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * STREAMS), most))
    print(report := asyncio.run(measure()))
    if not print_only:
        page.write("streams", report)


if __name__ == "__main__":
    main()
