"""`label`, `search`, `reindex` and `feed`."""

import json


def names(result):
    return [each["session"] for each in json.loads(result.stdout)]


def test_sessions_are_labeled_and_found(turnlog, stored):
    stored.append("我想退款 BK-7", session="a")
    stored.append("Hello", session="b")
    turnlog("label", "a", "tenant:acme", "url=http://a")
    assert names(turnlog("sessions", "--label", "url:http://a", "--json")) == ["a"]
    assert names(turnlog("sessions", "--until", "2020-01-01", "--json")) == []
    assert names(turnlog("search", "退款", "bk-7", "--label", "tenant:acme", "--json")) == ["a"]
    turnlog("reindex")
    assert names(turnlog("search", "hello", "--json")) == ["b"]
    assert "name:value" in turnlog("sessions", "--label", "acme", code=1).stderr


def test_the_feed_prints_each_event_once(turnlog, stored):
    stored.append("Hello", session="a")
    assert json.loads(turnlog("feed", "audit").stdout)["type"] == "message"
    stored.delete("a")
    assert json.loads(turnlog("feed", "audit").stdout)["type"] == "deleted"
    assert turnlog("feed").stdout == "audit\n"
    turnlog("feed", "audit", "--drop")
    assert turnlog("feed").stdout == ""


def test_the_feed_says_when_it_waits_for_another_reader(spawn, stored):
    stored.append("Hello", session="a")
    with stored.feed("audit") as feed:
        next(feed)
        process = spawn("feed", "audit")
        assert "Another process is reading 'audit'" in process.stderr.readline()
    printed, errors = process.communicate()
    assert (json.loads(printed)["type"], errors, process.returncode) == ("message", "", 0)


def test_since_and_until_take_a_time_ago(turnlog, stored):
    stored.append("Hello", session="a")
    for command in ["sessions"], ["search", "hello"]:
        assert names(turnlog(*command, "--since", "7d", "--json")) == ["a"]
        assert names(turnlog(*command, "--until", "7d", "--json")) == []
    turnlog("report", "--since", "7d", "--until", "1h")
    assert "not a number and a unit" in turnlog("report", "--since", "two days", code=2).stderr
