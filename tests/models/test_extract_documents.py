"""The batch example survives a rate limit and a kill, and pays for no finished document twice."""

import json
import re
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

from tests.models.mock import Call, Fail, Raw

EXAMPLE = [sys.executable, Path(__file__).parents[2] / "examples" / "extract_documents.py"]
COUNT, BEFORE_THE_KILL, WORKERS = 300, 100, 32


def invoices(folder):
    lines = (folder / "invoices.jsonl").read_text().splitlines()
    return {row["document"]: row["cents"] for row in map(json.loads, lines)}


def test_a_killed_batch_goes_on_where_it_stopped(pointed, tmp_path):
    paid, held, killed = [], threading.Semaphore(0), threading.Event()

    def extract(request):
        if request.number % 25 == 0:
            return Fail(429, headers={"Retry-After": "0.02"})
        if len(paid) >= BEFORE_THE_KILL and not killed.is_set():
            held.release()
            return Raw([], "stall")
        number, cents = re.findall(r"\d+", request.messages[-1]["content"])
        paid.append(number)
        name = request.body["tools"][0]["function"]["name"]
        return Call(name, {"number": number, "cents": int(cents)})

    pointed.default = extract
    command = [*EXAMPLE, "--model", "openai:any", "--count", str(COUNT)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as first:
        # Once every worker waits for an answer, each has stored all that it was answered before.
        all_wait = all(held.acquire(timeout=60) for _ in range(WORKERS))
        first.kill()
    assert all_wait
    killed.set()

    subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)

    assert Counter(paid) == {str(n): 1 for n in range(COUNT)}
    assert invoices(tmp_path) == {f"{n}.txt": n * 7 for n in range(COUNT)}


def test_it_runs_as_it_is_and_a_second_run_is_free(tmp_path):
    def run():
        command = [*EXAMPLE, "--count", "20"]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    first, second = run(), run()

    assert "20/20" in first
    assert "for 20 requests" in first
    assert "for 0 requests" in second
    assert len(invoices(tmp_path)) == 20
