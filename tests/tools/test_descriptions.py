"""However a tool or a parameter is described, the model reads it."""

import functools
from dataclasses import dataclass
from typing import Annotated

import msgspec
import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc, TypedDict

from turnlog import tool

GOOGLE = "Find it.\n\nArgs:\n    order (str): Its\n        number.\n\nReturns:\n    Its state."
NUMPY = (
    "Find it.\n\nParameters\n----------\norder : str\n    Its\n    number.\n\n"
    "Returns\n-------\nstr\n    Its state."
)
SPHINX = "Find it.\n\n:param str order: Its\n    number.\n:returns: Its state."


def told(function):
    spec = tool(function).spec
    fields = spec.parameters["properties"]
    return spec.description, {name: field.get("description") for name, field in fields.items()}


def find(shop: str, order: str):
    """Find it.

    Args:
        shop: Which shop.
        order: Its number.
    """


class Finder:
    """Find it.

    Args:
        order: Its number.
    """

    def __call__(self, order: str): ...


class Both:
    """Find it."""

    def __call__(self, order: str):
        """
        Args:
            order: Its number.
        """


@dataclass
class Keyed:
    key: str = "secret"

    def __call__(self, order: Annotated[str, "Its number."]):
        """Find it."""


class Desk:
    def find(self, order: str):
        """Find it.

        :param order: Its number.
        """


class Branch(Desk):
    def find(self, order: str): ...


def renamed():
    bound = functools.partial(lambda shop, order: None, "north")
    bound.__doc__ = Finder.__doc__
    return bound


@pytest.mark.parametrize(
    "function",
    [
        Finder(),
        Both(),
        Keyed(),
        Branch().find,
        functools.partial(find, "north"),
        functools.partial(find, shop="north"),
        functools.partial(Finder()),
        functools.cache(Desk().find),
        renamed(),
    ],
)
def test_every_kind_of_callable_is_described(function):
    assert told(function) == ("Find it.", {"order": "Its number."})


@pytest.mark.parametrize("docstring", [GOOGLE, NUMPY, SPHINX], ids=["google", "numpy", "sphinx"])
def test_each_style_describes_the_parameters_and_keeps_the_rest(docstring):
    def function(order: str): ...

    function.__doc__ = docstring
    description, parameters = told(function)
    assert parameters["order"].split() == ["Its", "number."]
    assert description.startswith("Find it.") and description.endswith("Its state.")
    assert "number" not in description


@pytest.mark.parametrize(
    "listing",
    [
        "Args:\n    order - Its number.",
        "Args:\n    order：订单号",
        "Args:\n    `order`: Its number.",
        "Args:\n    order: Its number.\n    Never guess it",
        "Args:\norder: Its number.",
        "参数:\n    order: 订单号",
    ],
)
def test_a_listing_that_is_not_understood_stays_in_the_description(listing):
    def function(order: str): ...

    function.__doc__ = f"Find it.\n\n{listing}"
    assert told(function)[0] == function.__doc__


def test_a_parameter_is_described_beside_its_type():
    def function(
        a: Annotated[str, "It."],
        b: Annotated[str, Doc("It.")] | None,
        c: Annotated[int, msgspec.Meta(description="It.")] = 1,
        d: Annotated[int, Field(description="It.")] = 1,
        e: int = Field(1, description="It."),
    ): ...

    assert told(function)[1] == dict.fromkeys("abcde", "It.")
    assert tool(function).validate({"a": "", "b": None}) == {"a": "", "b": None} | dict.fromkeys(
        "cde", 1
    )


class Model(BaseModel):
    """An order's line."""

    sku: Annotated[str, "The article."]
    count: int = Field(alias="qty")
    """How many."""


@dataclass
class Data:
    """An order's line."""

    sku: Annotated[str, "The article."]
    qty: int = 1
    """How many."""


class Typed(TypedDict):
    """An order's line."""

    sku: Annotated[str, "The article."]
    qty: int
    """How many."""


@pytest.mark.parametrize("kind", [Model, Data, Typed])
def test_the_fields_of_a_users_own_type_are_described(kind):
    def function(line: kind): ...

    schema = tool(function).spec.parameters["$defs"][kind.__name__]
    assert schema["description"] == "An order's line."
    described = {name: field["description"] for name, field in schema["properties"].items()}
    assert described == {"sku": "The article.", "qty": "How many."}
