"""All that a store holds, as someone who has its files or a dump of it would see it."""

import re
import subprocess
from pathlib import Path

import redis

from tests.servers import program

OLD, NEW = b"o" * 32, b"n" * 32


class Database:
    def __init__(self, url):
        self.url = url

    def secrets(self):
        """The word in each mark such as `SECRET_title_` that is to be found in it."""
        return {word.decode() for word in re.findall(rb"(?i)secret_?([a-z]+)_", self.dump())}

    def dump(self):
        return getattr(self, f"_{self.url.partition(':')[0]}")()

    def _sqlite(self):
        # In another process, since closing the file would drop this one's locks on it.
        path = Path(self.url.removeprefix("sqlite:///"))
        return subprocess.check_output(["cat", *path.parent.glob(f"{path.name}*")])

    def _postgresql(self):
        schema = re.search(r"//(\w+):", self.url)[1]
        text = subprocess.check_output([program("pg_dump"), "-a", "-n", schema, self.url])
        return re.sub(rb"\\\\x([0-9a-f]*)", lambda hex: bytes.fromhex(hex[1].decode()), text)

    def _redis(self):
        address, _, prefix = self.url.partition("?prefix=")
        with redis.Redis.from_url(address) as client:
            readers = {
                b"hash": client.hgetall,
                b"zset": lambda name: client.zrange(name, 0, -1),
                b"string": client.get,
                b"stream": client.xrange,
            }
            names = list(client.scan_iter(f"{prefix}:*", 1000))
            return repr([(name, readers[client.type(name)](name)) for name in names]).encode()
