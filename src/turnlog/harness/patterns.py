"""Matching an argument against patterns: strictly for a rule that allows, widely for the rest.

A path or a command can be written in many ways. `surely` holds only if the value plainly is what
the patterns describe. `possibly` holds if any reading of it is, or if it cannot be read.
"""

import posixpath
import re
import shlex
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from turnlog.harness.workspace import MOUNT

COMMAND_ARGUMENTS = ("command", "cmd")

_UPWARD = re.compile(r"(?:^|[/\\\s=])\.\.(?:$|[/\\\s])")
_HARMLESS_REDIRECTION = re.compile(r"(?<= )(?:2>&1|2?> ?/dev/null)(?=$|[ ;|&])")
# Words and quotes in which a shell expands, redirects and comments out nothing.
_SIMPLE_COMMAND = re.compile(r"""(?:[^;&|\n'"$`\\<>(){}#]|'[^']*'|"[^"$`\\]*")++""")
_SEPARATORS = re.compile(r"[;&|\n`(){}]")
_QUOTING = re.compile(r"""\\\n|['"\\]""")
_COMPUTED = re.compile(r"[$`]|\{[^\s{]*(?:,|\.\.)|(?:^|[;&|\n(])[ \t]*+[^\s;&|(*?\[]*+[*?\[]")


def surely(argument: str, value: str, patterns: Sequence[str]) -> bool:
    """Whether the value, or each command in it, fits one of the patterns."""
    if argument not in COMMAND_ARGUMENTS:
        path = posixpath.normpath(value)
        fits = any(fnmatchcase(path, posixpath.normpath(pattern)) for pattern in patterns)
        leaves = path.startswith(("/", "~")) and not any(p[:1] == path[0] for p in patterns)
        return fits and not leaves and not _UPWARD.search(value)
    value = _HARMLESS_REDIRECTION.sub("", value)
    if _SIMPLE_COMMAND.sub("", value).strip(";&|\n"):
        return False
    commands = [_spelled(part) for part in _SIMPLE_COMMAND.findall(value) if part.strip()]
    forms = [form for p in map(_spelled, patterns) for form in (p, p.removesuffix(" *"))]
    return bool(commands) and all(
        any(fnmatchcase(command, form) for form in forms) and not _UPWARD.search(command)
        for command in commands
    )


def possibly(argument: str, value: str, patterns: Sequence[str]) -> bool:
    """Whether the value fits a pattern in any letter case, folder or place in a command line."""
    value, patterns = _folded(value), [_folded(pattern) for pattern in patterns]
    if argument in COMMAND_ARGUMENTS:
        line = _QUOTING.sub("", value).replace("<", " < ").replace(">", " > ")
        readings = [f" {' '.join(part.split())} " for part in (line, *_SEPARATORS.split(line))]
        cores = [" ".join(_QUOTING.sub("", p).split()).removesuffix(" *") for p in patterns]
        forms = [f"*[ /]{core} *" for core in cores]
    else:
        readings = [f"/{value}/", f"/{_as_path(value)}/"]
        forms = [form for pattern in patterns for form in _path_forms(pattern)]
    return any(fnmatchcase(reading, form) for reading in readings for form in forms)


def covers(patterns: Sequence[str], folder: Path, path: str) -> bool:
    """`possibly`, for a path within a workspace's folder. A pattern may begin at the root."""
    inner = [each.removeprefix(f"{folder}/").removeprefix(f"{MOUNT}/") for each in patterns]
    return possibly("path", path, inner)


def is_computed(command: str) -> bool:
    """Whether the command has words that only the shell will know."""
    return bool(_COMPUTED.search(command))


def _spelled(command: str) -> str:
    return " ".join(shlex.split(command))


@lru_cache(maxsize=1024)
def _path_forms(pattern: str) -> list[str]:
    """Patterns for the path and all below it. An absolute one can also be reached by `..`."""
    pattern = _as_path(pattern)
    core = pattern.removesuffix("/*").rstrip("/")
    return [f"/{core}/*", f"*/..{core}/*"] if pattern.startswith("/") else [f"*/{core}/*"]


def _as_path(text: str) -> str:
    return posixpath.normpath(text.replace("\\", "/")).replace("//", "/")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())
