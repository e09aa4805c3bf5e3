"""How much of the machine one command may take, and noticing when it has taken more."""

import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LOW_DISK_ALLOWANCE = 16 * 2**20  # so that a command can still tidy up on a disk that is nearly full


class Limits(NamedTuple):
    """The limits of `Shell`, which describes them."""

    max_memory: int
    max_processes: int
    max_file_size: int
    min_free_disk: int

    def words(self, command: str, *, sandboxed: bool) -> list[str]:
        """The arguments that run a command under the limits that the kernel keeps for a process."""
        is_bash = os.path.exists("/bin/bash")
        shell, block = ("/bin/bash", 1024) if is_bash else ("/bin/sh", 512)
        limits = ["-c 0", f"-d {self.max_memory // 1024}", f"-f {self.max_file_size // block}"]
        if sandboxed and is_bash:  # outside a sandbox it would count all of the user's processes
            # A few more than allowed, so that `Watch` comes first and names the cause.
            limits.append(f"-u {self.max_processes + 8}")
        script = "".join(f"ulimit {limit} 2>/dev/null; " for limit in limits)  # unless it is lower
        return [shell, "-c", f'{script}exec "$0" -c -- "$1"', shell, command]


class Watch:
    """The limits on a whole command, which the kernel keeps only for each process or file."""

    def __init__(self, limits: Limits, folder: Path) -> None:
        self._limits, self._folder = limits, folder
        free = shutil.disk_usage(folder).free
        self._floor = min(limits.min_free_disk, free - min(free // 10, LOW_DISK_ALLOWANCE))

    def excess(self, pid: int) -> str | None:
        """The limit that a process and its descendants have passed, if there is one."""
        limits, sizes = self._limits, _resident_sizes(pid)
        if len(sizes) > limits.max_processes:
            return f"it ran over {limits.max_processes} processes"
        if sum(sizes) > limits.max_memory:
            return f"it took over {limits.max_memory:,} bytes of memory"
        if shutil.disk_usage(self._folder).free < self._floor:
            return "the disk is nearly full"
        return None


def _resident_sizes(root: int) -> list[int]:
    """The unshared memory of a process and of each descendant. Without /proc there are none."""
    children, family, sizes = defaultdict[int, list[int]](list), [root], []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(folder.name))
    for pid in family:
        family += children.pop(pid, ())
        with suppress(OSError):
            lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
            own = (line for line in lines if line.startswith((b"RssAnon:", b"RssShmem:")))
            sizes.append(sum(1024 * int(line.split()[1]) for line in own))
    return sizes
