"""What a command sees under bubblewrap, and whether bubblewrap works on this machine."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from turnlog.harness.access import UNLIMITED, Access
from turnlog.harness.masks import masks
from turnlog.harness.workspace import MOUNT, PRIVATE

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Not all of /usr or /etc: applications live in /usr/src, and their secrets in /etc.
_SYSTEM = [
    Path(prefix, name)
    for prefix in ("/", "/usr", "/usr/local")
    for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
] + [Path("/etc", name) for name in ("alternatives", "ld.so.cache", "localtime")]

# Stand-ins for the host's files. Programs fail if `localhost` or their own user has no name.
_NAMES = [Path(__file__).parent / "etc" / name for name in ("hosts", "passwd", "group")]
_IDENTITY = ["--hostname", "sandbox", "--uid", "1000", "--gid", "1000"]

_ISOLATION = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"]
_INNER = ["--unshare-user", "--cap-drop", "ALL", "--dev-bind", "/", "/"]
_SCRATCH = ("/dev/shm", "/tmp")


class Sandbox:
    """Makes the arguments that confine a command.

    Attributes:
        problem: Why there is no sandbox here, or `None` if a trial command has run in one.
    """

    def __init__(self, visible: Iterable[Path], scratch_bytes: int) -> None:
        self._scratch = [
            w for at in _SCRATCH for w in ("--size", str(scratch_bytes), "--tmpfs", at)
        ]
        self._program = shutil.which("bwrap") or ""
        self._visible = [*filter(Path.exists, _SYSTEM), *visible]
        self.problem = self._try() if self._program else "bubblewrap is not installed"

    def prefix(
        self, folder: Path | None = None, secret: Sequence[Path] = (), access: Access = UNLIMITED
    ) -> list[str]:
        """What goes before a command that may write in `folder`, and must not see `secret`."""
        sources = {Path("/etc", file.name): file for file in _NAMES}
        sources |= {path: path for path in self._visible}
        if Path("/etc") in sources:  # some of its files are links, which cannot be mounted over
            sources = {at: source for at, source in sources.items() if at.parent != Path("/etc")}
        mounts = [(at, ["--ro-bind", str(source), str(at)]) for at, source in sources.items()]
        covered = self._showing({*secret, Path("/home"), Path(os.path.expanduser("~"))})
        mounts += [(path, ["--tmpfs", str(path)]) for path in covered]
        mounts.sort(key=lambda mount: len(mount[0].parts))  # a deeper mount goes over the others
        words = [self._program, *_ISOLATION, *_IDENTITY, "--proc", "/proc", "--dev", "/dev"]
        words += self._scratch + [word for _, mount in mounts for word in mount]
        for at, source in dict(access.mounts).items():
            if not any(path.resolve().is_relative_to(source) for path in secret):
                words += ["--ro-bind", str(source), at]
        if folder:
            words += ["--bind", str(folder), MOUNT, "--chdir", MOUNT]
            if (folder / PRIVATE).is_dir() and not (folder / PRIVATE).is_symlink():
                covered.add(Path(MOUNT, PRIVATE))
                words += ["--tmpfs", f"{MOUNT}/{PRIVATE}"]
        for path in [*covered, "/dev", "/"]:
            words += ["--remount-ro", str(path)]
        if folder and (masking := masks(folder, access)):
            # A second sandbox, inside the first, mounts these. Another command can swap any of
            # their paths for a link meanwhile, and from there a link cannot lead to the host.
            words += ["--", self._program, *_INNER, *masking]
        return [*words, "--remount-ro", "/proc", "--"]

    def _showing(self, secret: set[Path]) -> set[Path]:
        """Each place at which a visible folder would show one of these, by whatever name."""
        real = {path.resolve() for path in secret if path.is_dir()}
        real -= set(_SYSTEM)  # some service accounts have /usr/sbin for a home
        sources = [(shown, shown.resolve()) for shown in self._visible]
        return {
            shown / path.relative_to(source)
            for path in real
            for shown, source in sources
            if path.is_relative_to(source)
        }

    def _try(self) -> str | None:
        try:
            words = [*self.prefix(), "/bin/sh", "-c", ":"]
            trial = subprocess.run(words, input=b"", capture_output=True, env={}, timeout=30)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap does not start: {type(error).__name__}"
        if trial.returncode:
            return f"bubblewrap fails: {trial.stderr.decode(errors='replace').strip():.200}"
        return None
