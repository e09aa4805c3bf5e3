"""Measurements of a process's work with its stores. With no sink, they go nowhere."""

from collections.abc import Callable
from typing import Literal
from weakref import WeakKeyDictionary

Vital = Literal["lease_lost", "commit_seconds", "sweep_lag", "waiting", "oldest_wait"]

# Each sink lasts as long as its key, and is called from whichever thread measured.
sinks: WeakKeyDictionary[object, Callable[[Vital, float], object]] = WeakKeyDictionary()


def record(vital: Vital, value: float) -> None:
    """Give a measurement to every sink."""
    if sinks:
        for sink in list(sinks.values()):
            sink(vital, value)
