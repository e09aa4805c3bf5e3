"""Tools in a module whose annotations are strings, and tools that are methods or are wrapped."""

from __future__ import annotations

import datetime
import functools
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel

from turnlog import InvalidInput, tool

if TYPE_CHECKING:
    from decimal import Decimal

    from turnlog import Context


def test_local_types_and_names_that_only_checkers_import():
    class Address(BaseModel):
        city: str

    @tool
    def ship(ctx: Context[Decimal], to: Address) -> Decimal: ...

    assert ship.validate({"to": {"city": "Oslo"}}) == {"to": Address(city="Oslo")}
    assert ship.restore("1.5") == "1.5"


def test_methods_of_every_kind():
    class Desk:
        @tool
        def plain(self, a: int): ...

        @tool
        @staticmethod
        def static(a: int): ...

        @tool
        def bare(self, ctx, a: int): ...

    for each in Desk().plain, Desk().static, Desk().bare:
        assert (each.spec.description, list(each.spec.parameters["properties"])) == ("", ["a"])


def test_the_model_reads_every_section_but_the_arguments():
    @tool
    def pay(cents: int):
        """Pay.

        Args:
            cents: How much.

        Note:
            Never twice.
        """

    assert (pay.__name__, pay.spec.description) == ("pay", "Pay.\n\nNote:\n    Never twice.")


def test_a_wrapper_cannot_hide_a_tools_approval():
    @tool(approval=True)
    def pay(cents: int): ...

    for wrapped in functools.partial(pay, cents=1), functools.wraps(pay)(lambda cents: pay(cents)):
        with pytest.raises(InvalidInput, match="outermost"):
            tool(wrapped)


@pytest.mark.parametrize("option", [{"timeout": "5"}, {"expires_in": datetime.timedelta(1)}])
def test_a_length_of_time_is_in_seconds(option):
    with pytest.raises(InvalidInput, match="seconds"):
        tool(lambda: 0, **option)
