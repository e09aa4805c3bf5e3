"""The shell tool: in a sandbox, or else with an approval for every command."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from turnlog import Context, InvalidInput, Middleware, ToolError, tool
from turnlog.harness import process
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
        visible: Further paths that commands may read, such as a virtual environment.
        env: Variables for commands. They get none of this process's.
        sandbox: `False` runs commands on the host, each with an approval.
    """

    def __init__(
        self,
        workspace: Workspace | str | os.PathLike[str],
        *,
        timeout: float = 120.0,
        max_output: int = 30_000,
        visible: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        sandbox: bool = True,
    ) -> None:
        if not all(isinstance(limit, int | float) and limit > 0 for limit in (timeout, max_output)):
            raise InvalidInput(f"timeout and max_output are above 0, not {timeout}, {max_output}.")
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

    @cached_property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self._visible)

    async def _problem(self) -> str | None:
        return await asyncio.to_thread(lambda: self.problem)

    async def _approval(self, ctx: Context, args: dict[str, Any]) -> str | None:
        if not (problem := await self._problem()):
            return None
        return f"This command will run on the host, with no sandbox ({problem})."

    async def _shell(self, ctx: Context, command: str) -> str:
        """Run a shell command in the workspace. Each starts afresh, and cannot ask for input."""
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"A command has at most {MAX_COMMAND_BYTES:,} bytes, and no U+0000.")
        folder = self.workspace.folder_for(ctx)
        words = ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", "-c", "--", command]
        if not await self._problem():
            secret = [self.workspace.root, Path(PRIVATE), *filter(None, [store_folder(ctx)])]
            words = self._sandbox.prefix(folder, secret) + words
        code, output = await process.run(words, folder, self._env, self.timeout, self.max_output)
        if code is None:
            raise ToolError(
                f"It was killed after {self.timeout:g} s. What it had done stands.\n{output}"
            )
        if code:
            raise ToolError(f"The exit code is {code}.\n{output}")
        return output or "[The command succeeded, with no output.]"
