"""Real servers on free loopback ports, and the fixtures that give a test an empty store."""

import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

STORES = ["memory", "sqlite", "redis", "postgres"]


class NotInstalled(Exception):
    """A server's program is not on this machine."""


def program(name):
    """The path of a server's program. Debian keeps several of them off the PATH."""
    folders = [os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"))]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise NotInstalled(f"{name} is not installed")


_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = iter(range(11_000 + os.getpid() % 500 * 16 + _worker, 32_768, 16))


def free_port():
    """A port that stays free: the system hands out none this low, and each worker has its own."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"{condition.__qualname__} did not come true in 60 s")
        time.sleep(0.02)


class Server:
    """A server with a folder and a port of its own. Both outlast `kill` and `start`."""

    refuses_root = False
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.port = free_port()
        self.folder = None
        self.process = None
        self.account = "nobody" if self.refuses_root and os.geteuid() == 0 else None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="turnlog-server-"))
        try:
            if self.account:
                shutil.chown(self.folder, self.account)
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process and self.process.poll() is None:
            self.thaw()
            self.process.send_signal(self.stop_signal)
            self.process.wait()
        shutil.rmtree(self.folder)

    def prepare(self):
        """Fill the folder before the first start."""

    def command(self):
        raise NotImplementedError

    def ready(self):
        with socket.create_connection(("127.0.0.1", self.port), 1):
            return True

    def start(self):
        """Start it, and return once it answers."""
        log, deadline = self.folder / "server.log", time.monotonic() + 60
        while time.monotonic() < deadline:
            # A start just after a kill fails while the old process's children are still going.
            if self.process is None or self.process.poll() is not None:
                with log.open("ab") as output:
                    self.process = subprocess.Popen(
                        self.command(),
                        cwd=self.folder,
                        user=self.account,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                    )
            time.sleep(0.02)
            with suppress(OSError):
                if self.ready():
                    return
        raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()[-2000:]}")

    def kill(self):
        """End it at once, as a crash does."""
        if self.process.poll() is None:
            self._signal(signal.SIGKILL)
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        self.process.send_signal(signal.SIGSTOP)  # So that it starts no child meanwhile.
        children = subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True)
        for pid in [*map(int, children.stdout.split()), self.process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


class RedisServer(Server):
    """Redis with an append-only file. Keywords change settings: `maxmemory_policy="…"`."""

    def __init__(self, **settings):
        super().__init__()
        self.settings = {"appendonly": "yes", "appendfsync": "always", "save": ""} | settings
        self.url = f"redis://127.0.0.1:{self.port}"
        self._numbers = itertools.count()

    def command(self):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        for name, value in self.settings.items():
            command += ["--" + name.replace("_", "-"), *(str(value).split() or [""])]
        return command

    def ready(self):
        with socket.create_connection(("127.0.0.1", self.port), 1) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(100).startswith((b"+PONG", b"-NOAUTH"))

    def cli(self, *command):
        """Run a command, and return what it printed."""
        client = [program("redis-cli"), "-h", "127.0.0.1", "-p", str(self.port)]
        return subprocess.check_output([*client, *map(str, command)], text=True).strip()

    def empty_store(self):
        """The URL of a store that nothing has used."""
        return f"{self.url}?prefix=store{next(self._numbers)}"

    def replica(self):
        """Another server, not yet started, that follows this one."""
        return RedisReplica(self)

    def fail_over(self, replica):
        """Hand over to a replica with nothing lost, and die."""
        self.cli("FAILOVER", "TO", "127.0.0.1", replica.port)
        wait_until(lambda: replica.cli("ROLE").startswith("master"))
        self.kill()
        replica.promote()


class RedisReplica(RedisServer):
    """Once it has started, it holds its primary's data, on its disk too."""

    def __init__(self, primary):
        super().__init__(**primary.settings | {"replicaof": f"127.0.0.1 {primary.port}"})
        self._primary = primary

    def prepare(self):
        self._primary.cli("CONFIG", "SET", "repl-diskless-sync", "no")  # which waits 5 s to begin

    def __enter__(self):
        super().__enter__()
        facts = {"master_link_status:up", "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"}
        wait_until(lambda: facts <= set(self.cli("INFO").split()))
        wait_until(lambda: "state=online" in self._primary.cli("INFO", "replication"))
        return self

    def promote(self):
        del self.settings["replicaof"]
        self.cli("REPLICAOF", "NO", "ONE")


class PostgresServer(Server):
    """Postgres, whose user `turnlog` has the password `PASSWORD`."""

    PASSWORD = "hunter2secret"
    refuses_root = True
    stop_signal = signal.SIGQUIT

    def __init__(self):
        super().__init__()
        self.url = f"postgresql://turnlog:{self.PASSWORD}@127.0.0.1:{self.port}"
        self._numbers = itertools.count()

    def prepare(self):
        (self.folder / "password").write_text(self.PASSWORD)
        options = "-D data -U turnlog --pwfile password -A password -E UTF8 --no-locale --no-sync"
        self._run("initdb", *options.split())

    def command(self):
        return [program("postgres"), *f"-D data -h 127.0.0.1 -p {self.port} -k".split(), ""]

    def ready(self):
        status = self.folder / "data" / "postmaster.pid"
        lines = status.read_text().split()
        return lines[:1] == [str(self.process.pid)] and lines[-1] == "ready"

    def sql(self, statement, database="postgres"):
        """Run a statement, and return what it printed."""
        return self._run("psql", "-XAtc", statement, f"{self.url}/{database}")

    def empty_store(self):
        """The URL of a store that nothing has used."""
        role = f"store{next(self._numbers)}"
        self.sql(
            f"CREATE ROLE {role} LOGIN PASSWORD '{self.PASSWORD}';"
            f"CREATE SCHEMA AUTHORIZATION {role}"
        )
        return f"{self.url.replace('//turnlog', f'//{role}')}/postgres"

    def empty_database(self):
        """Like `empty_store`, but slower, and for the user `turnlog`."""
        database = f"store{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {database}")
        return f"{self.url}/{database}"

    def replica(self):
        """Another server, not yet started, that follows this one."""
        return PostgresStandby(self)

    def fail_over(self, standby):
        """Make a standby synchronous, crash, and let it take over."""
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.sql("SELECT pg_reload_conf()")
        wait_until(lambda: self.sql("SELECT sync_state FROM pg_stat_replication") == "sync")
        self.sql("COMMENT ON DATABASE postgres IS 'All before this is on the standby.'")
        self.kill()
        standby.promote()

    def _run(self, name, *arguments):
        done = subprocess.run(
            [program(name), *arguments],
            cwd=self.folder,
            user=self.account,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{name} failed: {done.stderr}")
        return done.stdout.strip()


class PostgresStandby(PostgresServer):
    """A streaming standby, made from a base backup."""

    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def prepare(self):
        options = "-D data --write-recovery-conf --checkpoint fast --no-sync --no-manifest"
        self._run("pg_basebackup", *options.split(), "-d", self._primary.url)

    def promote(self):
        self._run("pg_ctl", "promote", "--wait", "-D", "data")


class PgBouncer(Server):
    """A pooler in transaction mode, with fewer backends than a store has connections."""

    refuses_root = True

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres

    def prepare(self):
        (self.folder / "users").write_text(f'"turnlog" "{self.postgres.PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\nserver_idle_timeout = 1\n"
        )

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]

    def empty_store(self):
        return self.postgres.empty_database().replace(f":{self.postgres.port}/", f":{self.port}/")


class RedisCluster:
    """Three primaries, each with a third of the slots."""

    def __init__(self):
        self.nodes = [
            RedisServer(cluster_enabled="yes", cluster_port=free_port()) for _ in range(3)
        ]
        self.empty_store = self.nodes[0].empty_store

    def __enter__(self):
        with ExitStack() as stack:
            for number, node in enumerate(self.nodes):
                stack.enter_context(node)
                first, end = number * 16384 // 3, (number + 1) * 16384 // 3
                node.cli("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
                node.cli("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            for node, other in itertools.combinations(self.nodes, 2):
                node.cli("CLUSTER", "MEET", "127.0.0.1", other.port, other.settings["cluster_port"])
            while not all("cluster_state:ok" in node.cli("CLUSTER", "INFO") for node in self.nodes):
                time.sleep(0.1)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


def serve(server):
    """The body of a fixture: the running server, or a skip that says what is missing."""
    try:
        with server:
            yield server
    except NotInstalled as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def redis_server():
    yield from serve(RedisServer())


@pytest.fixture(scope="session")
def postgres_server():
    yield from serve(PostgresServer())


@pytest.fixture
def memory_url():
    return "memory://"


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/sessions.db"


@pytest.fixture
def redis_url(redis_server):
    return redis_server.empty_store()


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.empty_store()


@pytest.fixture(params=STORES)
def store_url(request):
    """An empty store of each kind."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=STORES[1:])
def shared_store_url(request):
    """An empty store of each kind that processes can share."""
    return request.getfixturevalue(f"{request.param}_url")
