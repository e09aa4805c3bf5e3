"""Which of a call's approvals passes which gate.

An approval passes the gate that its giver was shown, for the arguments and the tool that they saw.
"""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec

from turnlog.session.state import Approval

USER = "user"  # the role that everyone holds in their own sessions
GRANTS = "turnlog.always"  # where in `ctx.state` approvals that hold for the session are kept

TOOL_CHANGED = "The tool has changed since this call was approved."
ARGUMENTS_CHANGED = "The arguments have changed since this call was approved."

Contract = dict[str, str]

_VERSION = ""  # no argument has this name


def contract_of(schema: dict[str, Any], version: str | None) -> Contract:
    """Digests of what an approver relies on: the tool's version, and each argument's schema."""
    properties = schema.get("properties")
    contract = {
        name: _digest(list(_with_definitions(part, schema, set())))
        for name, part in (properties.items() if isinstance(properties, dict) else ())
    }
    return contract if version is None else {**contract, _VERSION: _digest(version)}


def _with_definitions(part: Any, schema: dict[str, Any], seen: set[str]) -> Iterator[Any]:
    """A part of a schema, then each definition that it refers to."""
    yield part
    for reference in _references(part):
        if reference not in seen:
            seen.add(reference)
            target: Any = schema
            for name in reference.split("/")[1:]:
                target = target.get(name) if isinstance(target, dict) else None
            yield from _with_definitions(target, schema, seen)


def _references(part: Any) -> Iterator[str]:
    if isinstance(part, dict) and isinstance(part.get("$ref"), str):
        yield part["$ref"]
    if isinstance(part, dict | list):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _references(item)


def _digest(value: object) -> str:
    return blake2b(msgspec.json.encode(value, order="sorted"), digest_size=6).hexdigest()


class Approvals:
    """A call's approvals, as they stand against its tool as that is now."""

    def __init__(self, approvals: tuple[Approval, ...], contract: Contract) -> None:
        self._outdated = [each for each in approvals if _is_outdated(each, contract)]
        self._valid = [each for each in approvals if each not in self._outdated]

    def given_at(self, gate: str) -> Approval | None:
        """The latest approval at a middleware's gates, whatever its role."""
        return next((each for each in reversed(self._valid) if each.wait.gate == gate), None)

    def passing(self, gate: str, role: str | None) -> Approval | None:
        """The approval that passes this gate.

        A wait that names no gate was stored by format 1, or imported. The first gate to ask was
        the one shown, so that one takes it.
        """
        for each in self._valid:
            if (each.wait.gate, each.role) == (gate, role):
                return each
        for n, each in enumerate(self._valid):
            if each.wait.gate is None and role is None:
                self._valid[n] = each.replace(wait=each.wait.replace(gate=gate))
                return self._valid[n]
        return None

    def by_an_operator(self) -> Approval | None:
        """An operator's approval at any gate, which passes a plain `approval=True`."""
        return next((a for a in self._valid if a.answer.operator and a.role != USER), None)

    def was_outdated(self, gate: str, role: str | None) -> bool:
        """Whether this gate, which no approval passes, had one before the tool changed."""
        return any((each.wait.gate, each.role) == (gate, role) for each in self._outdated)

    def objection(self, args: dict[str, Any]) -> tuple[Approval, str] | None:
        """An approval that is not for what is about to run, and why. Its gate must ask again."""
        if self._outdated:
            return self._outdated[0], TOOL_CHANGED
        others = (each for each in self._valid if each.args != args and each.wait.gate is not None)
        return next(((each, ARGUMENTS_CHANGED) for each in others), None)


def _is_outdated(approval: Approval, now: Contract) -> bool:
    return has_changed(approval.wait.contract, now, approval.args)


def has_changed(then: Contract | None, now: Contract, args: dict[str, Any]) -> bool:
    """Whether a tool has become another, as far as a call with these arguments goes."""
    return then is not None and any(then.get(name) != now.get(name) for name in (_VERSION, *args))
