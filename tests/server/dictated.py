"""A model whose every piece comes when the test says."""

import asyncio

from turnlog import Model, Reply, Text, Thinking


class Dictated(Model):
    """Streams what the test puts in `pieces`: text, an error to raise, or None to finish."""

    id = "dictated"

    def __init__(self):
        self.pieces = asyncio.Queue()

    async def generate(self, request, deltas):
        text = ""
        while piece := await self.pieces.get():
            if isinstance(piece, Exception):
                raise piece
            if isinstance(piece, Thinking):
                deltas.thinking(piece.text)
            else:
                deltas.text(piece)
                text += piece
        return Reply((Text(text),))

    def say(self, *pieces):
        for piece in pieces:
            self.pieces.put_nowait(piece)
