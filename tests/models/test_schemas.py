"""A fitted schema is one that providers take, and still allows what the user's types allow."""

import copy
import enum
import json
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from turnlog.models.schemas import fit


class Size(enum.Enum):
    SMALL = "small"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


class Order(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    size: Size = Field(description="How big.")
    at: tuple[int, str]
    const: str | None = None
    discriminator: dict = {"const": 1}
    then: "Order | None" = None


ORDER = {"pet": {"kind": "dog"}, "size": "small", "at": [1, "a"]}


@pytest.mark.parametrize("narrow", [False, True])
def test_nested_and_recursive_types_keep_their_meaning(narrow):
    original = Order.model_json_schema()
    before = copy.deepcopy(original)

    schema = fit(original, narrow=narrow)

    allows = jsonschema.Draft202012Validator(schema).is_valid
    assert allows(ORDER | {"then": ORDER, "const": None})
    for wrong in ({"size": "big"}, {"pet": {"kind": "cat"}}, {"at": ["a", 1]}, {"then": {}}):
        assert not allows(ORDER | wrong)
    assert list(schema["properties"]) == list(Order.model_fields)
    assert schema["properties"]["discriminator"]["default"] == {"const": 1}
    assert "items" in schema["properties"]["at"]
    assert original == before


def test_gemini_gets_no_keyword_that_it_lacks():
    schema = fit(Order.model_json_schema(), narrow=True)
    assert "oneOf" not in json.dumps(schema)
    assert schema["$defs"]["Cat"]["properties"]["kind"]["enum"] == ["cat"]
    assert "$ref" not in schema["properties"]["size"]


def test_a_union_at_the_root_becomes_one_object():
    schema = fit(TypeAdapter(Cat | Dog).json_schema())
    assert (schema["type"], schema["required"], "anyOf" in schema) == ("object", ["kind"], False)
    jsonschema.validate({"kind": "cat", "lives": 9}, schema)
    jsonschema.validate({"kind": "dog"}, schema)


@pytest.mark.parametrize("schema", [{}, {"$ref": "#"}, {"$ref": "#/nowhere"}, {"properties": None}])
def test_a_schema_that_says_nothing_is_an_empty_object(schema):
    assert fit(schema) == {"type": "object", "properties": {}}


def test_references_are_inlined_unless_they_are_recursive():
    class Basket(BaseModel):
        pets: list[Cat | Dog]
        size: Size = Field(description="How big.")

    schema = fit(Basket.model_json_schema())

    assert "$" not in json.dumps(schema)
    assert schema["properties"]["size"]["description"] == "How big."
    assert schema["properties"]["size"]["enum"] == ["small"]
    assert "$ref" not in fit(Order.model_json_schema())["properties"]["size"]


def test_definitions_that_double_at_every_level_stay_references():
    levels = {str(n): {"prefixItems": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels | {"60": {"minimum": 1}}}
    assert fit(schema) == schema | {"type": "object"}
