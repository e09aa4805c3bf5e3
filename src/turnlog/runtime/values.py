"""`ctx.state`: a dict whose changes, nested ones too, become entries."""

import logging
from contextlib import suppress
from typing import Any

import msgspec

from turnlog.errors import InvalidInput
from turnlog.session.entries import Stored
from turnlog.session.text import to_json

logger = logging.getLogger("turnlog")

MAX_VALUE_BYTES = 2**20


class Values(dict[str, Any]):
    """A working copy of a session's values."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._saved = {name: to_json(value) for name, value in stored.items()}
        super().__init__({name: msgspec.json.decode(data) for name, data in self._saved.items()})

    def __setitem__(self, name: str, value: Any) -> None:
        _encoded(name, value)
        super().__setitem__(name, value)

    def take_in(self, stored: dict[str, Any]) -> None:
        """Adopt what others have stored, except where this copy has a change of its own."""
        for name in self._saved.keys() | stored.keys():
            data, saved = to_json(stored[name]) if name in stored else None, self._saved.get(name)
            with suppress(InvalidInput):
                own = _encoded(name, self[name]) if name in self else None
                if data is None and own == saved:
                    del self._saved[name], self[name]
                elif data is not None and data != saved and own == saved:
                    self._saved[name], self[name] = data, msgspec.json.decode(data)

    def changes(self) -> list[Stored]:
        """An entry for what has changed since the last call, if anything has."""
        changed = {}
        for name, value in self.copy().items():
            try:
                data = _encoded(name, value)
            except InvalidInput:  # put there by a nested change; it must not cost a tool its result
                logger.exception("A change to ctx.state was not saved")
                continue
            if data != self._saved.get(name):
                self._saved[name], changed[name] = data, msgspec.json.decode(data)
        removed = tuple(name for name in self._saved if name not in self)
        for name in removed:
            del self._saved[name]
        return [Stored(changed, removed)] if changed or removed else []


def _encoded(name: object, value: object) -> bytes:
    if not isinstance(name, str):
        raise InvalidInput(f"The keys of the state are strings, not {name!r:.80}.")
    try:
        data = to_json(value)
    except (TypeError, RecursionError) as error:
        raise InvalidInput(f"state[{name!r}] is not a JSON value: {error}") from error
    if len(data) > MAX_VALUE_BYTES:
        raise InvalidInput(
            f"state[{name!r}] has {len(data):,} bytes; the limit is {MAX_VALUE_BYTES:,}."
        )
    return data
