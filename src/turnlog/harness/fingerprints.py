"""Describing a value or a function in words that are the same in every process."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from uuid import UUID

MAX_DEPTH = 12

_PLAIN = (str, bytes, Number, NoneType, Enum, PurePath, UUID, date, time, timedelta, range)


def described(value: object, depth: int = MAX_DEPTH) -> str:
    """Text that tells this value from others. A `repr` may hold an address, or a set's order.

    A function is its code and the values that it refers to, as they are now. An object that is no
    plain data, such as a connection, is only its class.
    """
    if isinstance(value, _PLAIN) or type(value).__module__ == "ipaddress":
        return ascii(value)
    if isinstance(value, type | ModuleType):
        return value.__name__
    parts = [described(part, depth - 1) for part in _parts(value)] if depth else []
    if isinstance(value, set | frozenset | dict):
        parts.sort()
    return f"{type(value).__qualname__}({','.join(parts)})"


def _parts(value: object) -> list[object]:
    match value:
        case dict():
            return list(value.items())
        case list() | tuple() | set() | frozenset():
            return list(value)
        case re.Pattern():
            return [value.pattern, value.flags]
        case partial():
            return [value.func, value.args, value.keywords]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *_referred(value)]
    if callable(value) and (owner := getattr(value, "__self__", None)) is not None:  # a method
        function = getattr(value, "__func__", None) or getattr(value, "__name__", None)
        return [function, owner, *_attributes(owner)]
    if inspect.isroutine(value) and not hasattr(value, "__wrapped__"):  # it is written in C
        return [getattr(value, "__qualname__", None)]
    if callable(value):
        return [getattr(value, "__wrapped__", None) or type(value).__call__, *_attributes(value)]
    return _attributes(value) if _is_record(value) else []


def _is_record(value: object) -> bool:
    is_model = hasattr(type(value), "model_fields")
    return is_model or is_dataclass(value) or isinstance(value, SimpleNamespace)


def _attributes(value: object) -> list[object]:
    if isinstance(value, type | ModuleType):
        return []
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
    return [(name, getattr(value, name, None)) for name in sorted(set(names))]


def _referred(function: FunctionType) -> Iterator[object]:
    """The values of its closure and of the globals that it names, but for the function itself."""
    values = [function.__globals__.get(name) for name in _names(function.__code__)]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # it has not been assigned yet
            values.append(None)
    for value in values:
        is_foreign = isinstance(value, FunctionType) and value.__module__ != function.__module__
        is_named = is_foreign and "<" not in getattr(value, "__qualname__", "")
        yield getattr(value, "__qualname__", None) if is_named or value is function else value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
