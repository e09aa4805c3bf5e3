"""A model provider on loopback. It does what each message plans, and refuses a wrong request.

Run as a program, it prints its address and serves until its input closes. Given a file, it
records each request's conversation there.
"""

import asyncio
import itertools
import re
import sys
from collections import Counter
from pathlib import Path

import msgspec

from benchmarks.protocols import BY_PATH, Call, Json, Line
from benchmarks.script import Plan, shipped, tokens

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
REFUSAL = b"HTTP/1.1 400 Refused\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
PIECE = 16

_serial = itertools.count()


class Refused(Exception):
    """The request is not what a runtime that did all its work would send."""


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Refused(problem)


def _check_pairs(lines: list[Line]) -> None:
    waiting: list[str] = []
    for line in [*lines, Line("user")]:
        match line.kind:
            case "call":
                waiting.append(line.id)
            case "result":
                _require(line.id in waiting, f"the result {line.id} has no call")
                waiting.remove(line.id)
            case _:
                _require(not waiting, f"the calls {waiting} have no results")


def _latest_plan(lines: list[Line]) -> tuple[Plan, int]:
    for index in reversed(range(len(lines))):
        if lines[index].kind == "user" and (plan := Plan.read(lines[index].text)):
            return plan, index
    # A request of the runtime's own, such as for a summary. No turn's check accepts its answer.
    return Plan(calls=0, tokens=7), len(lines)


def _check_context(plan: Plan, body: Json, lines: list[Line], start: int) -> None:
    _require(body.get("stream", True), "the request does not stream")
    # A reply's calls are one message, however many they are.
    earlier = sum(
        not (line.kind == before.kind == "call")
        for before, line in itertools.pairwise([Line("user"), *lines[:start]])
    )
    _require(earlier >= plan.history, f"{earlier} earlier messages, not {plan.history}")
    images = Counter(line.kind for line in lines)["image"]
    _require(images >= plan.images, f"{images} images, not {plan.images}")
    offered = len(body.get("tools") or ())
    _require(offered >= max(plan.tools, bool(plan.calls)), f"only {offered} tools are offered")


def _order(plan: Plan, index: int) -> str:
    return f"A-{index}{'x' * plan.padding}{plan.note}"


def _check_results(plan: Plan, results: list[Line]) -> None:
    _require(len(results) == plan.calls, f"{len(results)} results, not {plan.calls}")
    _require(all(len(line.text) >= plan.result for line in results), "a result was cut short")
    if plan.tool == "lookup":
        text = "".join(line.text for line in results)
        for index in range(plan.calls):
            _require(shipped(_order(plan, index)) in text, f"result {index} is wrong")


def _call(plan: Plan, index: int) -> Call:
    name = "task" if plan.tool == "delegate" else "order"
    value = Plan().message if plan.tool == "delegate" else _order(plan, index)
    arguments = msgspec.json.encode({name: value}).decode()
    pieces = [arguments[at : at + PIECE] for at in range(0, len(arguments), PIECE)]
    return Call(f"call_{next(_serial):012d}", plan.tool, pieces)


def reply(path: str, request: bytes, record: Path | None) -> tuple[list[bytes], float]:
    """The events that answer a request, and the seconds between them."""
    protocol = next(protocol for suffix, protocol in BY_PATH.items() if suffix in path)
    body = msgspec.json.decode(request)
    lines = list(protocol.read(body))
    if record:
        with record.open("ab") as file:
            file.write(msgspec.json.encode(lines) + b"\n")
    _check_pairs(lines)
    plan, start = _latest_plan(lines)
    _check_context(plan, body, lines, start)
    usage = len(request) // 4
    results = [line for line in lines[start:] if line.kind == "result"]
    if plan.calls and not results:
        calls = [_call(plan, index) for index in range(plan.calls)]
        return list(protocol.write((), calls, usage)), 0.0
    _check_results(plan, results)
    return list(protocol.write(tokens(plan.tokens), (), usage)), plan.pace


async def _send(writer: asyncio.StreamWriter, events: list[bytes], pace: float) -> None:
    # Each event is an HTTP chunk of its own, as providers send them.
    chunks = [b"%x\r\n%b\r\n" % (len(event), event) for event in events]
    chunks[0] = STREAM + chunks[0]
    chunks[-1] += b"0\r\n\r\n"
    if not pace:
        writer.write(b"".join(chunks))
        return
    for chunk in chunks:
        writer.write(chunk)
        await asyncio.sleep(pace)


async def serve(record: Path | None) -> None:
    """Answer requests until standard input closes."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                (length,) = re.findall(r"(?im)^content-length: *(\d+)", head)
                request = await reader.readexactly(int(length))
                try:
                    await _send(writer, *reply(head.split()[1], request, record))
                except Refused as problem:
                    error = msgspec.json.encode({"error": {"message": str(problem)}})
                    writer.write(REFUSAL % len(error) + error)
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]) if sys.argv[1:] else None))
