"""Extract structured data from 10,000 documents, and pay for each one once.

    python examples/extract_documents.py                   # made-up invoices, a rate-limited mock
    python examples/extract_documents.py DIR --model dashscope:qwen-plus     # your *.txt files

Kill it at any point and start it again. Each document has a session named after its content, and
is sent with a `key`, so a finished one is answered from the store with no request.
"""

import argparse
import asyncio
import hashlib
import json
import re
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TextIO

from aiohttp import web
from pydantic import BaseModel
from rich.progress import MofNCompleteColumn, Progress

from turnlog import Agent, ModelError, TurnlogError
from turnlog.models import Model, OpenAIChat, Retry, resolve

WORKERS = 32
MOCK_REQUESTS_A_SECOND = 400


class Invoice(BaseModel):
    """The facts of one invoice."""

    number: str
    cents: int


async def extract_all(model: Model, documents: dict[str, str], out: TextIO) -> int:
    """Write a line of JSON for each document. Returns how many failed."""
    model.retry = Retry(attempts=20)  # a batch would rather wait out an outage than fail
    agent = Agent(model, instructions="Extract the invoice.", output=Invoice, lease_seconds=5)

    async def work(queue: Iterator[tuple[str, str]]) -> int:
        failed = 0
        for name, text in queue:
            session = "invoice-" + hashlib.sha256(text.encode()).hexdigest()
            try:
                result = await agent.run(text, session=session, key="extract")
                print(json.dumps({"document": name, **result.output.model_dump()}), file=out)
            except TurnlogError as error:
                if isinstance(error, ModelError) and error.kind in ("auth", "quota"):
                    raise  # every other document would fail too
                print(f"{name}: {error}", file=sys.stderr)
                failed += 1
            progress.advance(bar)
        return failed

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("Extracting", total=len(documents))
        queue = iter(documents.items())
        async with agent, asyncio.TaskGroup() as group:
            workers = [group.create_task(work(queue)) for _ in range(WORKERS)]
    return sum(worker.result() for worker in workers)


@asynccontextmanager
async def mock_model() -> AsyncIterator[Model]:
    """A stand-in for a provider. It reads the made-up invoices, and answers 429 when pressed."""
    second = served = paid = 0

    async def complete(request: web.Request) -> web.Response:
        nonlocal second, served, paid
        body, now = await request.json(), time.monotonic()
        second, served = int(now), served + 1 if int(now) == second else 1
        if served > MOCK_REQUESTS_A_SECOND:
            return web.Response(status=429, headers={"Retry-After": f"{second + 1 - now:.3f}"})
        paid += 1
        number, cents = re.findall(r"\d+", body["messages"][-1]["content"])
        arguments = json.dumps({"number": number, "cents": int(cents)})
        call = {"function": {"name": body["tools"][0]["function"]["name"], "arguments": arguments}}
        chunk = {"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\n", content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/chat/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield OpenAIChat("mock", f"http://127.0.0.1:{runner.addresses[0][1]}")
    finally:
        await runner.cleanup()
        print(f"Paid the mock for {paid:,} requests.")


async def main() -> int:
    parser = argparse.ArgumentParser(description="Extract invoices into a file of JSON lines.")
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of .txt files")
    parser.add_argument("--model", help="provider:name; by default a mock")
    parser.add_argument("--count", type=int, default=10_000, help="how many invoices to make up")
    parser.add_argument("--out", type=Path, default=Path("invoices.jsonl"))
    args = parser.parse_args()
    if args.folder is None:
        documents = {f"{n}.txt": f"Invoice {n}. Due: {n * 7} cents." for n in range(args.count)}
    elif not args.model:
        parser.error("the mock reads only its own invoices: pass --model provider:name")
    else:
        paths = sorted(args.folder.glob("*.[tT][xX][tT]"))
        documents = {path.name: path.read_text("utf-8-sig", "replace") for path in paths}
    if not documents:
        parser.error("there are no documents")
    async with AsyncExitStack() as stack:
        model = resolve(args.model) if args.model else await stack.enter_async_context(mock_model())
        out = stack.enter_context(args.out.open("w", encoding="utf-8"))
        failed = await extract_all(model, documents, out)
    print(f"Wrote {len(documents) - failed:,} of {len(documents):,} invoices to {args.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
