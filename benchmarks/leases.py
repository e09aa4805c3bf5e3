"""Whether live turns keep their leases on a distant store: `python -m benchmarks.leases`."""

import argparse
import asyncio
import time

from tests.servers import PostgresServer, RedisServer
from tests.stores.processes import Child
from tests.stores.relay import Relay
from turnlog import Agent
from turnlog.testing import ScriptedModel, call

ROUND_TRIP_SECONDS = 0.05
HOLD_SECONDS = 35  # more than two leases of the default length


def _line(request):
    return "Done." if request.messages[-1].role == "tool" else call("stay")


async def _rival(url: str) -> None:
    """Another worker, next to the store, which takes over any turn whose lease runs out."""
    await Agent(ScriptedModel(then="Taken over."), name="shop", store=url).recover(every=5)


async def _measure(name: str, url: str, turns: int) -> str:
    inside, leave = 0, asyncio.Event()

    async def stay() -> str:
        nonlocal inside
        inside += 1
        await leave.wait()
        return "stayed"

    with Relay(url) as relay, Child(_rival, url):
        relay.delay = ROUND_TRIP_SECONDS
        model = ScriptedModel(then=_line)
        async with Agent(model, name="shop", tools=[stay], store=relay.url) as agent:
            began = time.monotonic()
            runs = [asyncio.create_task(agent.run("Hello")) for _ in range(turns)]
            while inside + sum(run.done() for run in runs) < turns:
                await asyncio.sleep(0.5)
            started = time.monotonic() - began
            await asyncio.sleep(HOLD_SECONDS)
            leave.set()
            results = await asyncio.gather(*runs, return_exceptions=True)
    lost = sum(getattr(result, "text", None) != "Done." for result in results)
    return (
        f"{name}: {lost} of {turns:,} turns lost. All were in their tools after {started:.0f} s, "
        f"stayed for {HOLD_SECONDS} s more, and had ended after {time.monotonic() - began:.0f} s."
    )


def main() -> None:
    """Hold many turns open in one process on each server, beside a rival that sweeps."""
    parser = argparse.ArgumentParser("python -m benchmarks.leases", description=__doc__)
    parser.add_argument("--turns", type=int, default=5000)
    turns = parser.parse_args().turns
    for name, kind in ("Redis", RedisServer), ("Postgres", PostgresServer):
        with kind() as server:
            print(asyncio.run(_measure(name, server.empty_store(), turns)), flush=True)


if __name__ == "__main__":
    main()
