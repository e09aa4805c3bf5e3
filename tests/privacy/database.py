"""All that a store holds, as someone who has its files or a dump of it would see it."""

import os
import re
import subprocess
from pathlib import Path
from urllib.parse import quote

import redis

from tests.servers import program

OLD, NEW = b"o" * 32, b"n" * 32


class Database:
    def __init__(self, url, folder):
        self._index = folder / "index.db"
        index = f"&index={quote(f'sqlite:///{self._index}', safe='')}"
        self.url = url + index if url.startswith("redis") else url

    def secrets(self):
        """The word in each mark such as `SECRET_title_` that is to be found in it."""
        return {word.decode() for word in re.findall(rb"(?i)secret_?([a-z]+)_", self.dump())}

    def dump(self):
        return getattr(self, f"_{self.url.partition(':')[0]}")()

    def _sqlite(self):
        return _files(Path(self.url.removeprefix("sqlite:///")))

    def _postgresql(self):
        schema = re.search(r"//(\w+):", self.url)[1]
        text = subprocess.check_output([program("pg_dump"), "-a", "-n", schema, self.url])
        return re.sub(rb"\\\\x([0-9a-f]*)", lambda hex: bytes.fromhex(hex[1].decode()), text)

    def _redis(self):
        address, _, prefix = self.url.partition("&")[0].partition("?prefix=")
        with redis.Redis.from_url(address) as client:
            readers = {
                b"hash": client.hgetall,
                b"zset": lambda name: client.zrange(name, 0, -1),
                b"string": client.get,
                b"stream": client.xrange,
            }
            names = list(client.scan_iter(f"{prefix}:*", 1000))
            keys = [(name, readers[client.type(name)](name)) for name in names]
        return repr(keys).encode() + _files(self._index)


def _files(path):
    """Read in another process, since closing the file would drop this one's locks on it."""
    return subprocess.check_output(["cat", os.devnull, *path.parent.glob(f"{path.name}*")])
