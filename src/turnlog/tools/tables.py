"""Tables, arrays and rows as lists and dicts. The text of one leaves out all but a few values.

No library is imported here: a value of its types shows that it is loaded already.
"""

import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

# How Polars, Arrow, SQLAlchemy, PyTorch and their like give their values as Python's own.
_CONVERTERS = ("to_dicts", "to_pylist", "as_py", "_asdict", "to_list", "tolist")


def as_builtins(value: Any) -> Any:
    """A table as a list of rows, an array as nested lists, and any other value as it is."""
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA:
            return None
        if isinstance(value, pandas.DataFrame):
            return _rows(value)
        if isinstance(value, pandas.Series):
            return _series(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _array(value)
    for name in _CONVERTERS:
        if callable(getattr(type(value), name, None)):
            return getattr(value, name)()
    if callable(getattr(type(value), "keys", None)):  # such as a database's row
        names = list(value.keys())
        if len(set(names)) == len(names):
            return dict(value)
        return dict(zip(_distinct(names), value, strict=True))
    return value


def _rows(frame: Any) -> list[dict[str, Any]]:
    names = list(frame.columns)
    columns = [_values(column) for _, column in frame.items()]
    if not _counts_rows(index := frame.index):
        names = ["index" if name is None else name for name in index.names] + names
        columns = [_values(index.get_level_values(n)) for n in range(index.nlevels)] + columns
    names = _distinct(names)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _series(series: Any) -> Any:
    index = series.index
    if _counts_rows(index):
        return _values(series)
    if index.nlevels == 1 and index.is_unique:
        return dict(zip(_distinct(index), _values(series), strict=True))
    return _rows(series.to_frame("value" if series.name is None else series.name))


def _values(column: Any) -> list[Any]:
    """The values of a pandas column or index, with `None` for each kind of missing one."""
    values = _array(column.to_numpy()) if column.dtype == "float32" else column.tolist()
    return [None if gap else value for value, gap in zip(values, column.isna(), strict=True)]


def _counts_rows(index: Any) -> bool:
    """Whether an index only numbers the rows from 0, as it does again in each part of a concat."""
    if any(name is not None for name in index.names) or index.dtype.kind != "i":
        return False
    return all(number in (0, last + 1) for last, number in pairwise([-1, *index.tolist()]))


def _array(array: Any) -> Any:
    if fields := array.dtype.names:
        if array.ndim:
            return list(map(_array, array))
        return {name: _array(array[name]) for name in fields}
    if array.dtype.kind in "Mm":  # in nanoseconds, a time would become a bare integer
        unit = array.dtype.name.partition("[")[0]
        array = array.astype(f"{unit}[us]") if array.dtype.name.endswith("[ns]") else array
    elif array.dtype.kind == "f" and array.dtype.itemsize != 8:
        array = array.astype(str).astype(float)  # or else 0.1 becomes 0.10000000149011612
    return array.tolist()


def _distinct(labels: Iterable[Any]) -> list[str]:
    """Labels as keys. One that repeats is numbered, as `id` and `id.1`, so no value is lost."""
    keys: dict[str, int] = {}
    for label in labels:
        parts = label if isinstance(label, tuple) else [label]
        key = name = ".".join(filter(None, map(str, parts)))
        while key in keys:
            keys[name] += 1
            key = f"{name}.{keys[name]}"
        keys[key] = 0
    return list(keys)
