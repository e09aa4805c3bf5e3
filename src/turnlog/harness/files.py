"""The file tools: read, write, edit, list and search, inside a workspace."""

import asyncio
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from turnlog import Context, Middleware, Next, ToolError, ToolResult, ToolUse, tool
from turnlog.harness.access import Access, adding, current_access
from turnlog.harness.confined import MAX_ENTRIES, Place, located, names_of
from turnlog.harness.editing import replaced
from turnlog.harness.encodings import NOT_UTF8, check_overwrite, is_utf8, is_utf16
from turnlog.harness.patterns import covers
from turnlog.harness.workspace import MOUNT, Workspace, as_workspace

MAX_OUTPUT = 50_000  # characters
MAX_MATCH = 300
MAX_SEARCHED_BYTES = 256 * 2**20
MAX_GLOBS = 64

_CHOICE = re.compile(r"\{([^{},]*,[^{}]*)\}")
_MARKS = {stat.S_IFDIR: "/", stat.S_IFLNK: "@"}


class Files(Middleware):
    """Gives the model `read_file`, `write_file`, `edit_file`, `list_files` and `search_files`.

    Args:
        workspace: A `Workspace`, or the path of one that has a folder for each user.
        read_only: Leave out the tools that write.
        hide: Patterns for paths that neither these tools nor `shell` may touch, as `".env*"`.
    """

    def __init__(
        self,
        workspace: Workspace | str | os.PathLike[str],
        *,
        read_only: bool = False,
        hide: Sequence[str] = (),
    ) -> None:
        self.workspace = as_workspace(workspace)
        self.hide = [hide] if isinstance(hide, str) else list(hide)
        writers = [] if read_only else [self.write_file, self.edit_file]
        self.tools = [self.read_file, *writers, self.list_files, self.search_files]

    async def on_acting(
        self, ctx: Context, call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult:
        if not (self.hide and call.name == "shell"):
            return await next(call)
        with adding(Access(closed=(self._is_hidden,))):
            return await next(call)

    async def on_erase(self, user: str, tenants: Sequence[Mapping[str, str]] | None) -> None:
        await asyncio.to_thread(self.workspace.erase, user, tenants)

    @tool(idempotent=True)
    def read_file(self, ctx: Context, path: str, line: int = 1, column: int = 1) -> str:
        """Read a text file of the workspace, from a line and column that count from 1."""
        with self._located(ctx, path) as place:
            text = _text(data := place.read(), path)
        note = "" if is_utf8(data) else f"\n[The file {NOT_UTF8}. \ufffd marks what is unreadable.]"
        start = sum(map(len, islice(io.StringIO(text), min(max(line - 1, 0), len(text)))))
        start += max(column - 1, 0)
        if line < 1 or column < 1 or start >= max(len(text), 1):
            raise ToolError(f"{path!r} has no line {line} with a column {column}.")
        if len(text) - start <= MAX_OUTPUT:
            return text[start:] + note
        end = text.rfind("\n", start, start + MAX_OUTPUT) + 1 or start + MAX_OUTPUT
        line, column = text.count("\n", 0, end) + 1, end - text.rfind("\n", 0, end)
        return f"{text[start:end]}\n[The file goes on at line={line}, column={column}.]{note}"

    @tool(alone=True)
    def write_file(self, ctx: Context, path: str, content: str) -> str:
        """Create or overwrite a file in the workspace, with any folders that it needs."""
        if path.endswith("/"):
            raise ToolError(f"{path!r} names a folder. Write a file in it, and it is made.")
        with self._changing(ctx, path, create=True) as place:
            if "\ufffd" in content and place.mode():
                check_overwrite(place.read())
            place.write(data := content.encode())
        return f"Wrote {len(data)} bytes."

    @tool(alone=True)
    def edit_file(self, ctx: Context, path: str, old: str, new: str, every: bool = False) -> str:
        """Replace the exact text `old` in a file. It must occur once, unless `every` is set."""
        with self._changing(ctx, path) as place:
            _text(data := place.read(), path)
            data, count = replaced(data, old, new, every)
            place.write(data)
        return f"Replaced {count}."

    @tool(idempotent=True)
    def list_files(self, ctx: Context, path: str = ".", glob: str | None = None) -> str:
        """List a folder of the workspace; with a `glob` such as *.py, find names at any depth."""
        with self._located(ctx, path) as folder:
            places = _found(folder, glob) if glob else folder.children()
            shown = self._shown(ctx, places)
            lines = (p.path + _MARKS.get(stat.S_IFMT(p.mode()), "") for p in shown)
            return _listed(lines) or "Nothing is there."

    @tool(idempotent=True)
    def search_files(self, ctx: Context, text: str, path: str = ".", glob: str = "*") -> str:
        """Find the lines that hold `text`, in any letter case. It is not a regular expression."""
        if not text or "\n" in text:
            raise ToolError("text must not be empty, or span several lines.")
        with self._located(ctx, path) as place:
            if stat.S_ISDIR(place.mode()):
                lines = _search(self._shown(ctx, _found(place, glob or "*")), text)
            else:
                _text(place.read(), path)  # raises, and says why it cannot be searched
                lines = _search(iter([place]), text)
            return _listed(lines) or "No line holds that text."

    @contextmanager
    def _located(self, ctx: Context, path: str, create: bool = False) -> Iterator[Place]:
        folder = self.workspace.folder_for(ctx)
        if self._is_closed(folder, "/".join(names_of(folder, path))):
            raise ToolError(f"{path!r} is closed to this tool.")
        with located(folder, path, create=create) as place:
            yield place

    def _shown(self, ctx: Context, places: Iterator[Place]) -> Iterator[Place]:
        folder = self.workspace.folder_for(ctx)
        return (place for place in places if not self._is_closed(folder, place.path))

    def _is_closed(self, folder: Path, path: str) -> bool:
        is_ruled_out = path != "." and current_access().is_closed(folder, path)
        return is_ruled_out or self._is_hidden(folder, path)

    def _is_hidden(self, folder: Path, path: str) -> bool:
        return bool(self.hide) and covers(self.hide, folder, path)

    @contextmanager
    def _changing(self, ctx: Context, path: str, create: bool = False) -> Iterator[Place]:
        """The place, with its folder locked so that an edit from another session is not lost."""
        import fcntl

        with self._located(ctx, path, create) as place:
            fcntl.flock(place.folder, fcntl.LOCK_EX)
            yield place


def _text(data: bytes, path: str) -> str:
    if is_utf16(data):
        raise ToolError(f"{path!r} is not UTF-8 text: it is saved as UTF-16.")
    if b"\0" in data:
        raise ToolError(f"{path!r} is not UTF-8 text: it holds NUL bytes.")
    return data.decode("utf-8-sig", "replace")


def _found(folder: Place, glob: str) -> Iterator[Place]:
    globs = _alternatives(glob.removeprefix(f"{MOUNT}/").removeprefix("./").strip("/"))
    forms = {form for each in globs for form in (each, each.replace("**/", ""))}
    for count, place in enumerate(folder.walk()):
        if count == MAX_ENTRIES:
            raise ToolError(f"It stopped after {MAX_ENTRIES:,} names. Give a narrower path.")
        if any(fnmatchcase(f"/{place.path}", f"*/{form}") for form in forms):
            yield place


def _alternatives(glob: str) -> list[str]:
    """The globs that one such as `*.{js,ts}` stands for."""
    globs = [glob]
    for each in globs:
        if found := _CHOICE.search(each):
            start, end = each[: found.start()], each[found.end() :]
            globs += [start + choice + end for choice in found[1].split(",", MAX_GLOBS)]
        if len(globs) > MAX_GLOBS:
            raise ToolError(f"The glob stands for over {MAX_GLOBS} others. Give a simpler one.")
    return globs


def _search(places: Iterator[Place], text: str) -> Iterator[str]:
    searched = unread = foreign = 0
    for place in places:
        if stat.S_ISREG(place.mode()):
            try:
                data = place.read()
            except (OSError, ToolError):
                unread += 1
                continue
            if (searched := searched + len(data)) > MAX_SEARCHED_BYTES:
                raise ToolError(f"It stopped at {place.path!r}. Give a narrower path or glob.")
            foreign += is_utf16(data) or not (text.isascii() or b"\0" in data or is_utf8(data))
            with suppress(ToolError):  # it is not text
                yield from _matches(place.path, _text(data, place.path), text)
    if unread:
        yield f"[Files that are too large or unreadable, and were not searched: {unread}]"
    if foreign:
        yield f"[Files that are not UTF-8, in which that text could not be found: {foreign}]"


def _matches(path: str, content: str, text: str) -> Iterator[str]:
    if (text := text.lower()) in content.lower():
        for number, line in enumerate(io.StringIO(content), 1):
            if (at := line.lower().find(text)) >= 0:
                start = max(at - MAX_MATCH // 2, 0)
                yield f"{path}:{number}: {line[start : start + MAX_MATCH].rstrip()}"


def _listed(lines: Iterator[str]) -> str:
    """As many lines as fit, and a note if there are more or the search gave up."""
    taken, size = [], 0
    try:
        for line in lines:
            if (size := size + len(line) + 1) > MAX_OUTPUT:
                raise ToolError("There is more. Give a narrower path or glob.")
            taken.append(line)
    except ToolError as error:
        if not taken:
            raise
        taken.append(f"[{error}]")
    return "\n".join(taken)
