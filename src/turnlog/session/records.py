"""The base of every value that is stored."""

from typing import Any, Self

import msgspec


class Record(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """An immutable value that can be stored."""

    def replace(self, **changes: Any) -> Self:
        """Copy the record, with some fields changed.

        Args:
            **changes: The new values, by field.

        Returns:
            The copy.
        """
        return msgspec.structs.replace(self, **changes)
