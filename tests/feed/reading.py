"""Ways to read the feed in a test."""

import asyncio


async def drained(agent, name="audit"):
    """All that the name has not had yet."""
    return [event async for events in agent.feed(name, follow=False) for event in events]


async def until(feed, is_last):
    """The events of an open feed, to the end of the batch that has one that `is_last`."""
    found = []
    async with asyncio.timeout(60):
        while not any(map(is_last, found)):
            found += await anext(feed)
    return found


def said(events):
    return [event.text for event in events if event.type == "message" and event.text]


async def found(agent, text, **options):
    return [info.session for info in await agent.search(text, **options)]
