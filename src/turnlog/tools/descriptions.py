"""What a user has written about a tool, its parameters and their fields, wherever it stands."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

# The part of a docstring that lists the parameters, in the styles of Google, NumPy and Sphinx.
_PARAMETERS = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):\n (?:[ \t].*\n?|\n)*
      | ^(?:Other\ )?Parameters\n-+\n (?:(?!.+\n-+$).+\n?|\n(?=[ \t]|\w[\w, ]*(?:\ ?:|\n[ \t])))*\n*
      | ^[:@](?:param|arg|type)\b.*\n? (?:[ \t].*\n?)*""",
    re.MULTILINE | re.VERBOSE,
)


class Docstring(NamedTuple):
    """A docstring, as what it says of the whole and of each parameter."""

    description: str
    parameters: dict[str, str]


def docstring_of(function: Callable[..., Any], names: Collection[str]) -> Docstring:
    """What the docstrings of a callable say of it, and of its parameters, which have these names.

    Whatever is not understood as a parameter's stays in the description, so nothing is lost.
    """
    parsed = [_parse(text, names) for text in _docstrings(function)]
    parameters = {name: text for each in parsed for name, text in each.parameters.items()}
    return Docstring(joined(each.description for each in parsed), parameters)


def annotated(kind: Any) -> Iterator[str]:
    """The descriptions in `Annotated`: a plain string, a `Doc`, or a `Field` and its like."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        yield from annotated(arguments[0])
        for note in arguments[1:]:
            text = getattr(note, "documentation", None) or getattr(note, "description", note)
            if isinstance(text, str):
                yield inspect.cleandoc(text)
    elif origin in (Union, UnionType, NotRequired, Required):
        for argument in arguments:
            yield from annotated(argument)


def fields_of(cls: type) -> dict[str, str]:
    """The descriptions of a class's fields: in `Annotated`, or in a docstring under the field."""
    from docstring_parser import Docstring, attrdoc  # slow to import

    found: dict[str, list[str]] = {}
    with suppress(NameError):  # a type that is local to a function, or only for type checkers
        for name, kind in get_type_hints(cls, include_extras=True).items():
            found[name] = list(annotated(kind))
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in ("builtins", "pydantic", "typing"):
            continue
        with suppress(SyntaxError, TypeError):  # its source cannot be had
            attrdoc.add_attribute_docstrings(base, docstring := Docstring())
            for field in docstring.params:
                found.setdefault(field.arg_name, []).append(field.description or "")
    return {name: joined(texts) for name, texts in found.items()}


def joined(texts: Iterable[str | None]) -> str:
    """Several descriptions of one thing, as one."""
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _docstrings(function: Any) -> list[str]:
    own = vars(function).get("__doc__") if hasattr(function, "__dict__") else None
    is_partial = isinstance(function, partial)  # which newer Pythons take for a routine
    if not is_partial and (inspect.isroutine(function) or inspect.isclass(function)):
        return [inspect.getdoc(function) or ""]  # an override with none has that of its base
    if isinstance(own, str):  # a wrapper that took its function's, or a partial given one
        return [inspect.cleandoc(own)]
    if is_partial:
        return _docstrings(function.func)
    cls = type(function)
    written = (cls.__doc__ or "", cls.__call__.__doc__ or "")
    # A dataclass with no docstring is given its signature as one, defaults and all.
    return [inspect.cleandoc(text) for text in written if not text.startswith(f"{cls.__name__}(")]


def _parse(text: str, names: Collection[str]) -> Docstring:
    if not (listed := "".join(_PARAMETERS.findall(text))):
        return Docstring(text, {})
    import docstring_parser  # slow to import, and most tools have one line

    described = {
        name.strip(): parameter.description
        for parameter in docstring_parser.parse(f"\n{listed}").params
        for name in parameter.arg_name.split(",")
        if parameter.description
    }
    understood = described and all(name in names for name in described)
    return Docstring(_PARAMETERS.sub("", text).strip() if understood else text, described)
