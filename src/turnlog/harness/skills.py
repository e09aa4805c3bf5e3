"""Skills: folders with a `SKILL.md`, named in the prompt and loaded when the model asks."""

import asyncio
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from turnlog import Context, InvalidInput, Middleware, Next, ToolError, ToolResult, ToolUse, tool
from turnlog.errors import needs_extra
from turnlog.harness.access import Access, adding, current_access

MAX_BYTES = 2**20
MAX_FRONT_MATTER = 20_000
MAX_LISTED = 200
MOUNT = "/skills"  # where the sandbox shows them

_FENCE = re.compile(r"^---[ \t]*$", re.MULTILINE)
_INTRODUCTION = "Skills hold instructions for some tasks. Before such a task, call load_skill:"


class Skill(NamedTuple):
    """What a `SKILL.md` says, and the folder that it is in."""

    name: str
    description: str
    body: str
    folder: Path


class Skills(Middleware):
    """Lists skills in the system prompt, and gives the model `load_skill`.

    Args:
        *folders: Each is a skill, or holds skills. They are read now, so a mistake shows at once.

    Attributes:
        skills: By name.

    Raises:
        InvalidInput: A skill cannot be read, or two have one name.
    """

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        self.skills: dict[str, Skill] = {}
        for file in [file for folder in folders for file in _files(Path(folder).expanduser())]:
            skill = _read(file)
            if (other := self.skills.setdefault(skill.name, skill)).folder != skill.folder:
                raise InvalidInput(
                    f"{other.folder} and {skill.folder} both hold a skill {skill.name!r}. "
                    "Rename one."
                )
        lines = [f"- {skill.name}: {skill.description}" for skill in self.skills.values()]
        self._listing = "\n".join([_INTRODUCTION, *lines])
        self.tools = [self.load_skill]
        self._places: dict[str, str] = {}
        for name, skill in self.skills.items():
            place = f"{MOUNT}/{skill.folder.name}"
            while place in self._places.values():
                place += "_"
            self._places[name] = place

    async def on_system_prompt(self, ctx: Context, prompt: str) -> str:
        return f"{prompt}\n\n{self._listing}" if prompt else self._listing

    async def on_acting(
        self, ctx: Context, call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult:
        if call.name != "shell":
            return await next(call)
        mounts = await asyncio.to_thread(lambda: tuple(self._mounts()))
        with adding(Access(mounts=mounts)):
            return await next(call)

    @tool(idempotent=True)
    def load_skill(self, name: str, file: str | None = None) -> str:
        """Read a skill's instructions, or with `file` one of the files that come with it."""
        if (skill := self.skills.get(name)) is None:
            raise ToolError(f"There is no skill {name!r:.80}. Use: {', '.join(self.skills)}")
        files = _attachments(skill.folder)
        if not file or file.casefold() == "skill.md":
            listed = f"[Its files: {', '.join(files[:MAX_LISTED])}]{self._whereabouts(skill)}"
            return f"{skill.body}\n\n{listed}" if files else skill.body
        if (wanted := Path(file).as_posix()) not in files:
            raise ToolError(f"The skill {name!r} has no file {file!r:.80}.")
        try:
            return _text(skill.folder / wanted, wanted)
        except InvalidInput as error:
            raise ToolError(str(error)) from error

    def _mounts(self) -> Iterator[tuple[str, Path]]:
        """What the sandbox shows of the skills that have files."""
        for name, skill in self.skills.items():
            if files := _attachments(skill.folder):
                yield from _covering(self._places[name], skill.folder, files)

    def _whereabouts(self, skill: Skill) -> str:
        """Where a command finds the skill's files, if the agent has a shell."""
        if not (sandboxes := current_access().sandboxes):
            return ""
        place = self._places[skill.name] if sandboxes[-1] else skill.folder
        return (
            f"\n[In the shell they are in {shlex.quote(f'{place}/')}: give that path to run one.]"
        )


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InvalidInput(f"{folder} is not a folder. Give a skill's folder, or the one above it.")
    name = "[sS][kK][iI][lL][lL].[mM][dD]"
    inner = [each for each in sorted(folder.iterdir()) if not each.name.startswith(".")]
    if files := list(folder.glob(name)) or [file for each in inner for file in each.glob(name)]:
        return files
    raise InvalidInput(f"There is no SKILL.md in {folder}, or in the folders directly below it.")


def _covering(place: str, folder: Path, files: list[str]) -> Iterator[tuple[str, Path]]:
    """The fewest mounts that show these files of a folder, and none of its hidden names."""
    if next(folder.rglob(".*"), None) is None:
        yield place, folder
        return
    for name in sorted({file.partition("/")[0] for file in files}):
        inner = [file.removeprefix(f"{name}/") for file in files if file.startswith(f"{name}/")]
        yield from _covering(f"{place}/{name}", folder / name, inner)


def _attachments(folder: Path) -> list[str]:
    """The skill's other files, but for hidden ones and links that lead out of it."""
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in [Path(parent, name) for name in files if not name.startswith(".")]:
            if path.is_file() and path.resolve().is_relative_to(folder):
                names.append(path.relative_to(folder).as_posix())
    return sorted(name for name in names if name.casefold() != "skill.md")


def _read(file: Path) -> Skill:
    parts = _FENCE.split(_text(file, str(file)).lstrip(), 2)
    if len(parts) < 3 or parts[0]:
        raise InvalidInput(f"{file} must begin with front matter, between two lines of ---.")
    fields, folder = _fields(parts[1].replace("\xa0", " "), file), file.parent.resolve()
    name, description = fields.get("name") or folder.name, fields.get("description")
    if not (isinstance(name, str) and isinstance(description, str) and description.strip()):
        raise InvalidInput(f"{file} needs `name:` and `description:` as text in its front matter.")
    return Skill(" ".join(name.split()), " ".join(description.split()), parts[2].strip(), folder)


def _fields(front_matter: str, file: Path) -> dict[str, object]:
    with needs_extra("skills"):
        import yaml
    if len(front_matter) > MAX_FRONT_MATTER:
        raise InvalidInput(f"The front matter of {file} has over {MAX_FRONT_MATTER:,} characters.")
    try:
        fields = yaml.load(front_matter, yaml.BaseLoader)  # all text: `name: no` is not False
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidInput(
            f'The front matter of {file} is not YAML. Put "quotes" around a value that holds a '
            f"colon, and indent with spaces. {error}"
        ) from None
    return {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}


def _text(file: Path, label: str) -> str:
    try:
        if (size := file.stat().st_size) > MAX_BYTES:
            raise InvalidInput(f"{label} has {size:,} bytes; the limit is {MAX_BYTES:,}.")
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{label} is not UTF-8, at byte {error.start}. Save it as UTF-8."
        ) from None
    except OSError as error:
        raise InvalidInput(f"{label} cannot be read: {error.strerror}.") from None
