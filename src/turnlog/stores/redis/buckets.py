"""Which bucket a session is in, and how it is ranked there."""

import struct

BUCKETS = 32


def bucket_of(session: str) -> int:
    """The bucket of the session with this id."""
    return int(session[:2], 16) % BUCKETS


def sortable(time: float) -> str:
    """16 hex digits that sort as the number does."""
    bits = int.from_bytes(struct.pack(">d", time))
    return f"{2**64 - 1 - bits if time < 0 else 2**63 | bits:016x}"
