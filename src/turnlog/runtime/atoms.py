"""The texts, keys and numbers in a JSON value, which guards are shown one by one."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

Atom = str | int | float

_ATOMS = (str, int, float)


async def each_atom(value: Any, guard: Callable[[Atom, bool], Awaitable[Atom]]) -> Any:
    """A JSON value with its texts, keys and numbers guarded. `guard` is told which are texts."""
    if isinstance(value, dict):
        return {
            await guard(key, False) if key.strip() else key: await each_atom(item, guard)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [await each_atom(item, guard) for item in value]
    return await guard(value, isinstance(value, str)) if type(value) in _ATOMS else value


def atoms_in(schema: Any) -> Iterator[Atom]:
    """The names, choices and bounds in a schema."""
    if isinstance(schema, dict):
        yield from schema
        schema = [*schema.values()]
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from atoms_in(item)
    elif type(schema) in _ATOMS:
        yield schema


def text_of(atom: Atom) -> str:
    """An atom as a person would write it."""
    return atom if isinstance(atom, str) else str(atom).removesuffix(".0")
