"""Tool results that are too large for the context: shown in part, and read in pages."""

from turnlog import Context, Message, Tool, ToolError, ToolResult, result_text, tool
from turnlog.harness.tokens import head, tail, tokens

NOTE_TOKENS = 50  # room for the note that says what is left out


def abridged(message: Message, limit: int) -> Message:
    """The message, with its results cut to about `limit` tokens in all. Small ones stay whole."""
    texts = {result.id: _text(result) for result in message.results}
    sizes = sorted(map(tokens, texts.values()))
    if sum(sizes) <= limit:
        return message
    while sizes[0] * len(sizes) <= limit:
        limit -= sizes.pop(0)
    share = max(limit // len(sizes), 2 * NOTE_TOKENS)
    results = [
        result.replace(output=_excerpt(text, result.id, share))
        if tokens(text := texts[result.id]) > share
        else result
        for result in message.results
    ]
    return message.replace(content=tuple(results))


def reader(limit: int) -> Tool:
    """The tool that reads a result in pages of at most `limit` tokens."""

    @tool(idempotent=True)
    async def read_result(ctx: Context, id: str, offset: int = 0) -> str:
        """Read on in a tool result that was shown only in part."""
        result = _find(ctx.messages, id) or _find(await ctx.history(), id)
        if result is None:
            raise ToolError(f"No result has the id {id!r:.80}. Use the one in the result's note.")
        text = _text(result)
        if not 0 <= offset <= len(text):
            raise ToolError(f"The offset is {offset}, but the result has {len(text)} characters.")
        page = head(text[offset:], limit - NOTE_TOKENS)
        end = offset + len(page)
        return page if end == len(text) else f"{page}\n{_note(id, end, len(text) - end)}"

    return read_result


def _text(result: ToolResult) -> str:
    """What the tool gave, without the runtime's words around it."""
    if result.output is None:
        return ""
    return result_text(ToolResult(result.id, result.name, "ok", result.output))


def _excerpt(text: str, id: str, limit: int) -> str:
    quarter = (limit - NOTE_TOKENS) // 4
    start, end = head(text, 3 * quarter), tail(text, quarter)
    return f"{start}\n{_note(id, len(start), len(text) - len(start) - len(end))}\n{end}"


def _note(id: str, offset: int, missing: int) -> str:
    return f'[{missing} characters are left out here: read_result(id="{id}", offset={offset})]'


def _find(messages: list[Message], id: str) -> ToolResult | None:
    return next((r for message in reversed(messages) for r in message.results if r.id == id), None)
