"""Reasoning that a model writes at the start of its text, between tags such as `<think>`."""

from turnlog.session.messages import Block, Message, Text, Thinking

_OPENINGS = ("<think>", "<thinking>", "<thought>", "<mm:think>")


class TagSplitter:
    """Tells the reasoning from the visible text, wherever the pieces are cut.

    Attributes:
        tag: The name of the tag that the text began with, if it did.
        finished: All that follows is visible, so the splitter is no longer needed.
    """

    def __init__(self) -> None:
        self.tag = ""
        self.finished = False
        self._closed = False
        self._blank: list[str] = []
        self._held = ""

    def split(self, piece: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the text that `piece` settles. What may be part of a tag is held."""
        if self.finished or (not self._blank and piece[:1].isalnum()):
            self.finished = True
            return "", piece
        text, thought, self._held = self._held + piece, "", ""
        if not self.tag:
            start = text.lstrip()
            self._blank.append(text[: len(text) - len(start)])
            if not start.startswith(_OPENINGS):
                if not last and any(opening.startswith(start) for opening in _OPENINGS):
                    self._held = start
                    return "", ""
                self.finished = True
                return "", "".join(self._blank) + start
            self.tag, _, text = start[1:].partition(">")
        if not self._closed:
            closing = f"</{self.tag}>"
            thought, found, text = text.partition(closing)
            self._closed = bool(found)
            cut = thought.rfind("<", -len(closing))
            if not (found or last) and cut >= 0 and closing.startswith(thought[cut:]):
                thought, self._held = thought[:cut], thought[cut:]
        text = text.lstrip()
        self.finished = bool(text)
        return thought, text


class UnopenedThought:
    """Holds the start of a reply, which is reasoning if the chat template wrote the `<think>`."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._recent = ""

    def add(self, piece: str) -> bool:
        """Hold a piece. Returns whether a tag has come, which tells what the text is."""
        self._pieces.append(piece)
        self._recent = self._recent[-len("</think>") :] + piece
        return "</think>" in self._recent or self._recent.lstrip().startswith("<think>")

    def text(self, is_cut_off: bool) -> str:
        """What was held, with the opening tag if it is reasoning."""
        text = "".join(self._pieces)
        is_thought = text and (is_cut_off or "</think>" in text)
        return f"<think>{text}" if is_thought and not text.lstrip().startswith(_OPENINGS) else text


def untagged(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    """A reply's blocks, with its tagged reasoning as `Thinking`."""
    splitter, split = TagSplitter(), list[Block]()
    last = next((block for block in reversed(blocks) if type(block) is Text), None)
    for block in blocks:
        if type(block) is not Text:
            split.append(block)
            continue
        thought, text = splitter.split(block.text, block is last)
        if thought.strip():
            split.append(Thinking(thought, {"tag": splitter.tag}))
        if text or block.opaque:
            split.append(block.replace(text=text))
    return tuple(split)


def retagged(message: Message) -> Message:
    """A reply as its model wrote it, with such reasoning back in the text."""
    for at, block in enumerate(message.content):
        if type(block) is Thinking and block.opaque and (tag := block.opaque.get("tag")):
            before, after = message.content[:at], message.content[at + 1 :]
            said = Text("")
            if after and type(after[0]) is Text:
                said, after = after[0], after[1:]
            said = said.replace(text=f"<{tag}>{block.text}</{tag}>\n\n{said.text}".rstrip())
            return retagged(message.replace(content=(*before, said, *after)))
    return message
