"""Measurements of a process's work with its stores. With no sink, they go nowhere."""

from collections.abc import Callable
from typing import Literal
from weakref import finalize

Vital = Literal["lease_lost", "commit_seconds", "sweep_lag", "waiting", "oldest_wait"]
Sink = Callable[[Vital, float], object]

sinks: dict[int, Sink] = {}  # by the id of their owner


def add_sink(owner: object, sink: Sink) -> None:
    """Have `sink` called from whichever thread measures, for as long as its owner lasts."""
    sinks[id(owner)] = sink
    finalize(owner, sinks.pop, id(owner), None)


def record(vital: Vital, value: float) -> None:
    """Give a measurement to every sink."""
    for sink in list(sinks.values()):
        sink(vital, value)
