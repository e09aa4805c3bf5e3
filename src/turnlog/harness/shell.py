"""The shell tool: in a sandbox, or else with an approval for every command."""

import asyncio
import logging
import os
import signal
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from turnlog import Context, InvalidInput, Middleware, Next, ToolError, ToolResult, ToolUse, tool
from turnlog.harness import process
from turnlog.harness.access import Access, adding, current_access
from turnlog.harness.limits import Limits, Watch
from turnlog.harness.sandbox import PATH, Sandbox
from turnlog.harness.workspace import PRIVATE, Workspace, as_workspace, store_folder

logger = logging.getLogger("turnlog.harness")

MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument


class Shell(Middleware):
    """Gives the model `shell`, which runs a command in the workspace, under bubblewrap.

    Args:
        workspace: A `Workspace`, or the path of one that has a folder for each user.
        timeout: Seconds after which a command is killed, with all that it started.
        max_output: How many bytes of output are kept, half from each end.
        max_memory: The bytes of memory for a command. Its `/tmp` may hold half as many besides.
        max_processes: How many processes a command may have at once.
        max_file_size: The bytes of the largest file that a command may write.
        min_free_disk: A command is killed when it takes the disk's free bytes below this.
        visible: Further paths that commands may read, such as a virtual environment.
        env: Variables for commands. They get none of this process's.
        sandbox: `False` runs commands on the host, each with an approval.

    Raises:
        InvalidInput: A limit is not above 0, or a path or a variable cannot be used.
    """

    def __init__(
        self,
        workspace: Workspace | str | os.PathLike[str],
        *,
        timeout: float = 120.0,
        max_output: int = 30_000,
        max_memory: int = 2 * 2**30,
        max_processes: int = 512,
        max_file_size: int = 512 * 2**20,
        min_free_disk: int = 2**30,
        visible: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        sandbox: bool = True,
    ) -> None:
        if not all(isinstance(limit, int | float) and limit > 0 for limit in (timeout, max_output)):
            raise InvalidInput(
                f"timeout and max_output must be above 0, not {timeout}, {max_output}."
            )
        self._limits = Limits(max_memory, max_processes, max_file_size, min_free_disk)
        for name, limit in self._limits._asdict().items():
            if not (type(limit) is int and limit > 0):
                raise InvalidInput(f"{name} must be a whole number above 0, not {limit!r:.80}.")
        for name, value in (env or {}).items():
            if not isinstance(value, str | os.PathLike):
                raise InvalidInput(f"env[{name!r}] must be text, not {type(value).__name__}.")
        if isinstance(visible, str | os.PathLike):
            raise InvalidInput(f"visible is a list of paths. Pass [{visible!r}].")
        self._visible = [Path(os.path.abspath(Path(path).expanduser())) for path in visible]
        for path in self._visible:
            if not path.exists() or path == path.parent:
                raise InvalidInput(f"visible holds {str(path)!r}, which is missing or the root.")
        self.workspace, self.timeout, self.max_output = as_workspace(workspace), timeout, max_output
        self._env = {"PATH": PATH, "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb", **(env or {})}
        self._wants_sandbox = sandbox
        self.tools = [tool(self._shell, name="shell", approval=self._approval, alone=True)]

    @cached_property
    def problem(self) -> str | None:
        """Why commands are not confined, or `None` if they are. The first reading tries it out."""
        if not self._wants_sandbox:
            return "it is switched off"
        if problem := self._sandbox.problem:
            logger.warning("The shell has no sandbox, so each command needs approval: %s", problem)
        return problem

    async def on_acting(
        self, ctx: Context, call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult:
        if call.name != "load_skill":
            return await next(call)
        with adding(Access(sandboxes=(not await self._problem(),))):
            return await next(call)

    async def on_erase(self, user: str, tenants: Sequence[Mapping[str, str]] | None) -> None:
        await asyncio.to_thread(self.workspace.erase, user, tenants)

    @cached_property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self._visible, max(self._limits.max_memory // 2, 1))

    async def _problem(self) -> str | None:
        return await asyncio.to_thread(lambda: self.problem)

    async def _approval(self, ctx: Context, args: dict[str, Any]) -> str | None:
        if not (problem := await self._problem()):
            return None
        return f"This command will run on the host, with no sandbox ({problem})."

    async def _shell(self, ctx: Context, command: str) -> str:
        """Run a shell command in the workspace. Each starts afresh, and cannot ask for input."""
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(
                f"A command may have at most {MAX_COMMAND_BYTES:,} bytes, and no U+0000."
            )
        folder = self.workspace.folder_for(ctx)
        sandboxed = not await self._problem()
        words = self._limits.words(command, sandboxed=sandboxed)
        if sandboxed:
            secret = [self.workspace.root, Path(PRIVATE), *filter(None, [store_folder(ctx)])]
            words[:0] = await asyncio.to_thread(
                self._sandbox.prefix, folder, secret, current_access()
            )
        code, output, excess = await process.run(
            words, folder, self._env, self.timeout, self.max_output,
            Watch(self._limits, folder).excess,
        )  # fmt: skip
        if code is None:
            why = f"because {excess}" if excess else f"after {self.timeout:g} s"
            raise ToolError(f"It was killed {why}. What it had done stands.\n{output}")
        if code in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ):
            output += f"[A file may have at most {self._limits.max_file_size:,} bytes.]"
        if code:
            raise ToolError(f"The exit code is {code}.\n{output}")
        return output or "[The command succeeded, with no output.]"
