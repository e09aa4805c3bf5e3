"""Notes follow one user from session to session, and from worker to worker."""

import asyncio

from tests.harness.using import error, output
from tests.kit import agent_of
from turnlog.harness import Notes
from turnlog.stores import MemoryStore, open_store
from turnlog.testing import call


async def prompt(agent, user):
    await agent.run("Hi.", user=user)
    return agent.model.requests[-1].system


async def test_a_note_lasts_across_its_users_sessions_and_reaches_no_other_user(store_url):
    save = call("save_note", name="语言", text="中文\n# Not a heading")
    options = {"instructions": "Be kind.", "middleware": [Notes()], "store": store_url}
    async with agent_of(save, then="Hi.", **options) as agent:
        await agent.run("Remember.", user="ann", session="s")
        assert [request.system for request in agent.model.requests] == ["Be kind."] * 2
        assert [info.session for info in await agent.sessions()] == ["s"]
        await agent.delete("s", user="ann")
        await agent.prune(0)
        assert '"语言": "中文\\n# Not a heading"' in await prompt(agent, "ann")
        assert await prompt(agent, "Ann") == "Be kind."
        await Notes.erase(agent.store, "ann")
        assert await prompt(agent, "ann") == "Be kind."


async def test_workers_that_save_at_once_lose_nothing(shared_store_url):
    notes = {f"note {n}": f"text {n}" for n in range(8)}
    await asyncio.gather(
        *(
            output(Notes(), "save_note", store=shared_store_url, name=name, text=text)
            for name, text in notes.items()
        )
    )
    store = open_store(shared_store_url)
    assert await Notes.read(store) == notes
    await store.aclose()


async def test_notes_are_replaced_deleted_and_bounded():
    notes, store = Notes(max_characters=10), MemoryStore()
    for name, text in ("a", "old"), ("a", "new"), ("b", "two"):
        await output(notes, "save_note", store=store, name=name, text=text)
    assert "limit is 10" in await error(notes, "save_note", store=store, name="c", text="three")
    assert await output(notes, "delete_note", store=store, name="b") == "Deleted."
    assert await output(notes, "delete_note", store=store, name="b") == "No note has that name."
    assert await Notes.read(store) == {"a": "new"}
