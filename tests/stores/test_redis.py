"""What is particular to Redis: durability, expiry, prefixes, TLS and Cluster."""

import asyncio
import subprocess

import pytest

from tests.servers import RedisServer, free_port, program, serve
from tests.stores.logs import KEY, entries, grown, until, write
from tests.stores.relay import Relay
from turnlog.errors import StoreError
from turnlog.stores import Batch, Key, Query


@pytest.fixture
def server(request):
    yield from serve(RedisServer(**getattr(request, "param", {})))


@pytest.mark.parametrize(
    ("server", "options", "setting"),
    [
        ({"appendonly": "no"}, "", "appendonly yes"),
        ({"appendfsync": "everysec"}, "", "appendfsync is everysec"),
        ({"no_appendfsync_on_rewrite": "yes"}, "", "no-appendfsync-on-rewrite no"),
        ({"rename_command": "CONFIG hidden"}, "", "appendfsync cannot be read"),
        ({"maxmemory_policy": "allkeys-lru"}, "", "maxmemory-policy is allkeys-lru"),
        ({"maxmemory_policy": "volatile-ttl"}, "&expire=60", "maxmemory-policy is volatile-ttl"),
    ],
    indirect=["server"],
)
async def test_a_server_that_may_lose_turns_needs_consent(server, options, setting, connect):
    url = server.empty_store() + options
    with pytest.raises(StoreError, match=f"{setting}.*durable=false"):
        await write(connect(url))
    assert server.cli("DBSIZE") == "0"
    await write(connect(url + "&durable=false"))
    assert server.cli("DBSIZE") != "0"


@pytest.mark.parametrize("server", [{"maxmemory_policy": "volatile-lru"}], indirect=True)
async def test_keys_that_never_expire_are_safe_from_a_volatile_policy(server, connect):
    store = connect(server.url)
    await write(store)
    assert await entries(store) == [b"entry"]


async def test_a_full_server_refuses_an_append_whole(server, connect):
    store = connect(server.url)
    await write(store)
    server.cli("CONFIG", "SET", "maxmemory", "1")
    with pytest.raises(StoreError, match="maxmemory"):
        await store.append(KEY, Batch("log", 1, [b"a", b"b"]))
    assert await entries(store) == [b"entry"]
    await store.delete(KEY)
    assert server.cli("DBSIZE") == "0"


async def test_callers_wait_for_a_connection_to_a_full_server(server, connect):
    server.cli("CONFIG", "SET", "maxclients", 3)
    store, keys = connect(server.url), [Key("ada", str(number)) for number in range(30)]
    await asyncio.gather(*(write(store, key) for key in keys))
    assert len(await store.sessions(Query())) == 30


async def test_a_user_with_only_the_prefixs_keys_and_no_channels(server, connect):
    server.cli("ACL", "SETUSER", "app", "on", ">secret", "~turnlog:*", "resetchannels", "+@all")
    store = connect(server.url.replace("//", "//app:secret@"))
    await asyncio.gather(grown(store, KEY, 1), write(store))
    assert len(await store.sessions(Query())) == 1


async def test_all_keys_have_the_prefix_and_go_with_their_session(server, connect):
    store = connect(server.url + "?prefix=shop")
    await store.lease(Key("ada", "never written"), "writer", 600)
    await store.renew(Key("ada", "never written"), "writer", 0)
    assert server.cli("DBSIZE") == "0"
    await write(store, status="waiting", due=5.0)
    assert {key.split(":")[0] for key in server.cli("KEYS", "*").split()} == {"shop"}
    assert await entries(connect(server.url)) == []
    await store.delete(KEY)
    assert server.cli("DBSIZE") == "0"


async def test_only_idle_sessions_expire_and_they_go_whole(server, connect):
    lasting, store = connect(server.url + "?expire=600"), connect(server.url + "?expire=0.05")
    kept = [Key("bob", name) for name in ("waiting", "running", "leased")]
    for key in kept:
        await write(lasting, key)
    await write(store, kept[0], status="waiting")
    await write(store, kept[1], status="running", due=0.0)
    await store.lease(kept[2], "writer", 600)
    [line] = await store.sessions(Query(status="idle"))
    await store.append(kept[2], Batch("log", 1, [b"a"], "writer", line))
    for part in "inbox", "snapshot":
        await store.append(KEY.sibling(part), Batch("log", 0, [b"a"]))
    await write(store)

    async def expired():
        return not await entries(store)

    await until(expired)
    assert [await entries(store, KEY.sibling(part)) for part in ("inbox", "snapshot")] == [[], []]
    assert {line.session for line in await store.sessions(Query())} == {k.session for k in kept}
    for key in kept:
        assert len(await entries(store, key)) == 2
        await store.delete(key)
    assert server.cli("DBSIZE") == "0"


async def test_a_lease_keeps_a_session_that_is_about_to_expire(server, connect):
    store = connect(server.url + "?expire=60")
    await write(store)
    await store.lease(KEY, "writer", 600)
    assert max(int(server.cli("TTL", key)) for key in server.cli("KEYS", "*").split()) > 60


@pytest.fixture
def tls_server(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]

    class TlsServer(RedisServer):
        def prepare(self):
            command = [program("openssl"), *request.split(), *options]
            subprocess.run(command, check=True, capture_output=True)

    yield from serve(
        TlsServer(
            tls_port=free_port(), tls_cert_file=certificate, tls_key_file=key, tls_auth_clients="no"
        )
    )


async def test_tls_checks_the_certificate_and_the_host(tls_server, connect):
    url = f"rediss://127.0.0.1:{tls_server.settings['tls_port']}"
    trust = f"?ssl_ca_certs={tls_server.settings['tls_cert_file']}"
    await write(connect(url + trust))
    assert await entries(connect(url + trust)) == [b"entry"]
    for doubtful in url, url.replace("127.0.0.1", "localhost") + trust:
        with pytest.raises(StoreError, match="certificate"):
            await entries(connect(doubtful))


async def test_a_cluster_spreads_sessions_over_its_nodes(redis_cluster, cluster_url, connect):
    store = connect(cluster_url)
    for number in range(40):
        await write(store, Key("ada", str(number)))
    pattern = cluster_url.partition("prefix=")[2] + ":*"
    assert all(node.cli("KEYS", pattern) for node in redis_cluster.nodes)


async def test_a_cluster_is_used_through_its_other_nodes_once_the_first_is_gone(
    cluster_url, connect
):
    keys = [Key("ada", str(number)) for number in range(40)]
    with Relay(cluster_url) as first_node:
        store = connect(first_node.url)
        for key in keys:
            await write(store, key)
    with pytest.raises(StoreError):
        for key in keys:
            await entries(store, key)
    assert [await entries(store, key) for key in keys] == [[b"entry"]] * 40


async def test_a_session_follows_its_slot_to_another_node(redis_cluster, cluster_url, connect):
    store, nodes = connect(cluster_url), redis_cluster.nodes
    await write(store, status="waiting")
    pattern = cluster_url.partition("prefix=")[2] + ":*"
    [source] = [node for node in nodes if node.cli("KEYS", pattern)]
    target = nodes[nodes.index(source) - 1]
    slot = source.cli("CLUSTER", "KEYSLOT", source.cli("KEYS", pattern).split()[0])
    target_id = target.cli("CLUSTER", "MYID")
    target.cli("CLUSTER", "SETSLOT", slot, "IMPORTING", source.cli("CLUSTER", "MYID"))
    source.cli("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    keys = source.cli("CLUSTER", "GETKEYSINSLOT", slot, 10_000).split()
    source.cli("MIGRATE", "127.0.0.1", target.port, "", 0, 60_000, "KEYS", *keys)
    source.cli("CONFIG", "RESETSTAT")
    writing = asyncio.create_task(write(store, entry=b"meanwhile"))

    async def turned_away():
        return "errorstat_ASK" in source.cli("INFO", "errorstats")

    await until(turned_away)
    for node in target, *nodes:
        node.cli("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    await writing
    assert await entries(store) == [b"entry", b"meanwhile"]
    assert len(await store.sessions(Query())) == 1
