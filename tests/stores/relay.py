"""A loopback relay in front of a test server, which counts traffic and can lose it."""

import asyncio
import re
import threading
from contextlib import suppress


class Relay:
    """Reach the server through `url`.

    Attributes:
        round_trips: How often a client has sent something after an answer, or as its first word.
        connections: How many clients have connected.
        refusing: While set, new connections are closed at once.
        lose_reply_to: The next request with these bytes arrives, and its connection is then cut.
        delay: The seconds that a round trip takes.
    """

    def __init__(self, url):
        self._target = url
        self._port = int(re.search(r"127\.0\.0\.1:(\d+)", url)[1])
        self._writers = set()
        self.round_trips = self.bytes = self.connections = 0
        self.refusing = False
        self.lose_reply_to = None
        self.delay = 0
        self._silenced = set()

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(started)], daemon=True
        )
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def cut(self):
        """Break every open connection."""
        asyncio.run_coroutine_threadsafe(self._cut(), self._loop).result()

    def silence(self):
        """Drop all that the open connections carry from now on. New connections work."""
        self._silenced = set(self._writers)

    def redirect(self, port):
        """Send new connections to another server on this machine."""
        self._port = port

    async def _cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        port = server.sockets[0].getsockname()[1]
        self.url = self._target.replace(f"127.0.0.1:{self._port}", f"127.0.0.1:{port}")
        started.set()
        await self._stop.wait()
        server.close()
        await self._cut()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    async def _relay(self, requests, client):
        answered, doomed = True, False
        self.connections += 1

        def on_request(data):
            nonlocal answered, doomed
            self.round_trips += answered
            answered = False
            if self.lose_reply_to and self.lose_reply_to in data:
                self.lose_reply_to, doomed = None, True
            return True

        def on_reply(_):
            nonlocal answered
            answered = True
            return not doomed

        try:
            replies, server = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError:
            client.close()
            return
        await asyncio.gather(
            self._pump(requests, server, on_request), self._pump(replies, client, on_reply)
        )

    async def _pump(self, reader, writer, passes):
        self._writers.add(writer)
        with suppress(OSError):
            while not (self.refusing or self._stop.is_set()):
                data = await reader.read(1 << 18)
                if data and writer in self._silenced:
                    continue
                if not data or not passes(data):
                    break
                if self.delay:
                    await asyncio.sleep(self.delay / 2)
                self.bytes += len(data)
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
        writer.close()
