"""Labels, and the scopes that they draw."""

import json
from collections.abc import Collection, Mapping
from hashlib import blake2b

from turnlog.errors import InvalidInput
from turnlog.session.messages import Record

MAX_LABELS = 64

Labels = Mapping[str, str]

UNRESOLVED = {"turnlog.unresolved": "yes"}  # in the index row of a session with an unknown call
COPIED_BY = "turnlog.copied_by"  # of an operator's copy of a user's session


class LabelScope(Record, frozen=True):
    """The sessions that have these labels.

    Attributes:
        owner: A user whose sessions are also within it if they only lack a label.
    """

    labels: dict[str, str]
    owner: str | None = None

    def admits(self, labels: Labels, user: str | None = None) -> bool:
        """Whether a session with these labels, of this user, is within the scope."""
        if user is not None and user == self.owner:
            labels = {**self.labels, **labels}
        return self.labels.items() <= labels.items()


def tenant_id(labels: Labels) -> str:
    """32 hex digits that stand for a scope's labels, in whatever order they are given."""
    pairs = sorted((name, str(value)) for name, value in labels.items())
    return blake2b(json.dumps(pairs).encode(), digest_size=16).hexdigest()


def changes(labels: Labels, fixed: Collection[str], wanted: Labels) -> dict[str, str]:
    """What is new in `wanted`. Raises `InvalidInput` if the session cannot take it."""
    new = {name: value for name, value in wanted.items() if labels.get(name) != value}
    for name in new.keys() & fixed:
        raise InvalidInput(
            f"The label {name!r} keeps the session within its scope, and cannot be changed."
        )
    if len(labels.keys() | new.keys()) > MAX_LABELS:
        raise InvalidInput(f"A session may have {MAX_LABELS} labels at most.")
    return new
