"""Schemas as pydantic and zod write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from aserve.api.grammar import GrammarSpec
from aserve.errors import RequestError
from tests.api.grammar.vocabulary import Vocabulary


class Colour(enum.StrEnum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def record(names):
    return {"type": "object", "propertyNames": {"type": "string", **names}, "additionalProperties": {"type": "integer"}}


ENFORCED = [
    (of(dict[Colour, int]), {"red": 1}, {"blue": 1}),
    (of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {}),
    (of(tuple[int, str]), [1, "a"], [1, 2]),
    (of(datetime.datetime), "2024-01-02T03:04:05Z", "today"),
    (of(uuid.UUID), str(uuid.UUID(int=1)), "a"),
    (of(ipaddress.IPv4Address), "10.0.0.1", "a"),
    (of(pathlib.Path), "a", 1),
    (of(pydantic.Json[int]), "1", 1),
    (of(pydantic.Base64Str), "YQ==", 1),
    (record({}), {"a": 1}, {"a": "b"}),
    (record({"pattern": "^a+$"}), {"aa": 1}, {"b": 1}),
]
LOOSENED = [
    (of(set[str]), ["a"], [1]),
    (record({"minLength": 2}), {"ab": 1}, {"ab": "c"}),
    ({"type": "string", "format": "email", "pattern": r"^(?!\.)\S+@\S+$"}, "a@b.org", "a"),
    ({"oneOf": [of(Cat), {"properties": {"size": {"type": "integer"}}, "type": "object"}]}, {"kind": "cat"}, 1),
    ({"properties": {"not": {"type": "integer", "not": {"const": 0}}}}, {"not": 1}, {"not": "a"}),
    ({"type": "object", "patternProperties": {"^a": {"const": 1}, "b$": {"const": 1}}}, {"ab": 1}, 1),
]


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary()


def accepted(vocabulary, schema, strict, *values):
    spec = GrammarSpec("json_schema", json.dumps(schema), strict=strict)
    return [value for value in values if vocabulary.accepts(spec, json.dumps(value))]


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_what_can_be_enforced_is(vocabulary, schema, good, bad):
    assert accepted(vocabulary, schema, True, good, bad) == accepted(vocabulary, schema, False, good, bad) == [good]


@pytest.mark.parametrize(("schema", "good", "bad"), LOOSENED)
def test_the_rest_is_loosened_unless_strict(vocabulary, schema, good, bad):
    assert accepted(vocabulary, schema, False, good, bad) == [good]
    with pytest.raises(RequestError):
        accepted(vocabulary, schema, True, good)


def test_decimals_are_served(vocabulary):
    assert accepted(vocabulary, of(decimal.Decimal), False, 1.5, "1.5", []) == [1.5, "1.5"]
