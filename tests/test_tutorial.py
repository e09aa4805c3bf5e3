"""The tutorial, followed from start to end, with a real crash, browser and Postgres."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.manual import ROOT, blocks_in
from tests.servers import free_port, program, wait_until

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
TOKEN = "for-the-staff"


class Reader:
    """Someone who saves the page's files, and types only commands that are on the page."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if name != "TURNLOG_STORE"}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env["TURNLOG_TOKEN"] = TOKEN
        self.unsaved = {block.split("\n")[0][2:]: block for block in blocks_in(PAGE)}

    def save(self, *titles):
        for title in titles:
            with (self.folder / title.split(",")[0]).open("a") as file:
                file.write(self.unsaved.pop(title))

    def type(self, command, *, keys="", call_id="", sees="", status=0):
        assert all(text in PAGE for text in (command, keys, sees))
        done = subprocess.run(
            command.replace("CALL_ID", call_id),
            shell=True,
            cwd=self.folder,
            env=self.env,
            input=keys and keys + "\n",
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        assert sees in done.stdout
        return done.stdout

    def waiting_call(self):
        [call_id] = re.findall(r"call_\w+", self.type("turnlog pending"))
        return call_id

    def refunds(self):
        return (self.folder / "ledger.txt").read_text().split()[1::2]

    @contextmanager
    def serving(self, command):
        assert command in PAGE
        port = free_port()
        arguments = [*command.split(), "--port", str(port)]
        server = subprocess.Popen(arguments, cwd=self.folder, env=self.env, start_new_session=True)

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def refund_in_a_browser(url):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(url)
        page.get_by_label("Message").fill("Please refund A3")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("log")).to_contain_text("Waiting for our staff", timeout=30_000)

        staff = playwright.request.new_context(
            extra_http_headers={"authorization": f"Bearer {TOKEN}"}
        )
        [wait] = page.request.get(f"{url}/desk/api/sessions/chat").json()["pending"]
        [visitor] = page.context.cookies()
        answers = f"{url}/desk/api/sessions/chat/answers"
        approval = {"answers": [{"type": "approve", "id": wait["id"]}]}
        assert page.request.post(answers, data=approval).status == 403
        assert staff.post(f"{answers}?user=visitor-{visitor['value']}", data=approval).ok
        expect(page.get_by_role("log")).to_contain_text("A3 is refunded.", timeout=30_000)


def test_a_reader_can_follow_the_tutorial(tmp_path, postgres_url):
    reader = Reader(tmp_path)
    reader.save("stand_in.py", "shop.py")
    found = "A1 is a teapot, and has been delivered."
    reader.type("turnlog chat shop:agent --session s1", keys="Where is A1?", sees=found)

    reader.save("bank.py", "shop.py, continued")
    reader.type("turnlog chat shop:agent --session s2", keys="Please refund A1")
    call_id = reader.waiting_call()
    assert reader.refunds() == []
    reader.type("turnlog approve shop:agent s2 CALL_ID", call_id=call_id, sees="A1 is refunded.")
    reader.type("turnlog approve shop:agent s2 CALL_ID", call_id=call_id)
    assert reader.refunds() == ["A1"]

    reader.type("turnlog chat shop:agent --session s3", keys="Please refund A2")
    reader.type(
        "CRASH=1 turnlog approve shop:agent s3 CALL_ID", call_id=reader.waiting_call(), status=1
    )
    assert "A2 is refunded." not in reader.type("turnlog show s3")
    time.sleep(15)  # as the page says: the lease runs out, which no event announces
    wait_until(lambda: "s3" in reader.type("turnlog recover shop:agent"))
    reader.type("turnlog show s3", sees="A2 is refunded.")
    assert reader.refunds() == ["A1", "A2"]

    reader.type("turnlog export s2 -o s2.jsonl")
    reader.env["TURNLOG_STORE"] = postgres_url
    reader.type("turnlog import s2.jsonl")

    reader.save("shop.py, changed")
    reader.type("turnlog replay shop:agent", sees="`refund` is now denied: 1 turn", status=1)
    reader.type("turnlog check shop:agent")

    reader.save("app.py")
    (tmp_path / "index.html").write_text(*blocks_in(PAGE, "html"), "utf-8")
    with reader.serving("uvicorn app:app --workers 2 --timeout-graceful-shutdown 30") as url:
        refund_in_a_browser(url)
    assert reader.refunds() == ["A1", "A2", "A3"]
    assert reader.unsaved == {}
