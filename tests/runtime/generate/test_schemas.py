"""jsonschema judges what random walks through the grammar write."""

import datetime
import decimal
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from sparkport import SparkportError
from sparkport.models.source import open_checkpoint
from sparkport.runtime.generate.grammar import Grammars
from sparkport.runtime.generate.options import Options


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | Cat | None" = None


TYPES = {
    "tagged": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "keys": dict[Literal["a", "b.c"], bool],
    "ids": dict[uuid.UUID, None],
    "int64": pydantic.conint(ge=-(2**63), le=2**63 - 1),
    "several": tuple[Path, bytes, pydantic.SecretStr, decimal.Decimal, datetime.date],
}
NULLS = {"type": "object", "additionalProperties": {"type": "null"}}
SCHEMAS = {name: pydantic.TypeAdapter(kind).json_schema() for name, kind in TYPES.items()} | {
    "record": NULLS | {"propertyNames": {"type": "string"}},
    "full record": NULLS | {"propertyNames": {"type": "string", "enum": ["a", "b"]}, "required": ["a", "b"]},
    "short keys": NULLS | {"propertyNames": {"minLength": 1, "maxLength": 2}},
    "key pattern": NULLS | {"propertyNames": {"pattern": "^x[a-c]$"}},
    "look-ahead": {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{3,6}$"},
    "never": {"type": "object", "properties": {"a": {"not": {}}}, "additionalProperties": False},
    "inert": {"type": "array", "items": {"type": "null"}, "uniqueItems": False, "if": {}, "dependentRequired": {}},
    "numbers": {"oneOf": [{"const": 1, "title": "One"}, {"const": 2}]},
    "keywords as keys": {"type": "object", "properties": {"format": {"const": {"$ref": 1}}}, "required": ["format"]},
    "pointer": {"type": "array", "prefixItems": [{"enum": [1]}, {"$ref": "#/prefixItems/0"}], "items": False},
    "own guidance": {"type": "array", "items": {"type": "null"}, "x-guidance": {"item_separator": ";"}},
    "above 0": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
    "below 0": {"type": "number", "minimum": -0.5, "exclusiveMaximum": 0},
    "near 2^53": {"type": "integer", "minimum": 2**53 - 3, "maximum": 2**53 + 3},
}


@pytest.fixture(scope="module")
def answers(checkpoint):
    tokenizer = open_checkpoint(str(checkpoint)).tokenizer()
    grammars, weights = Grammars(tokenizer, 300), np.ones(300)
    weights[[1, *tokenizer.encode('"'), *tokenizer.encode("}"), *tokenizer.encode("]")]] = 40

    def answers(**options):
        rng, finished = random.Random(0), []
        for _ in range(20):
            grammar, tokens = grammars.constraint(Options.of(None, **options)), []
            while not grammar.complete and len(tokens) < 200:
                tokens += rng.choices(range(300), (weights * grammar.allowed()).tolist())
                grammar.advance(tokens[-1])
            finished += [json.loads(tokenizer.decode(tokens))] if grammar.complete else []
        assert len(finished) >= 5
        return finished

    return answers


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_finished_answer_is_valid(answers, name):
    for answer in answers(json_schema=SCHEMAS[name]):
        jsonschema.validate(answer, SCHEMAS[name])


PLACE = {"properties": {"city": {"type": "null"}}, "type": "object"}


@pytest.mark.parametrize(
    ("parameters", "keys"),
    [
        ({"type": "object"}, set()),
        ({"properties": {"place": {"$ref": "#/$defs/place"}}, "$defs": {"place": PLACE}}, {"place", "city"}),
        ({"allOf": [PLACE, {"properties": {"day": {"type": "null"}}}]}, {"city", "day"}),
        (Dog.model_json_schema(), {"kind", "friend"}),
    ],
)
def test_a_forced_call_has_only_its_tools_keys(answers, parameters, keys):
    tools, seen = [{"type": "function", "function": {"name": "go", "parameters": parameters}}], set()
    for call in answers(tools=tools, tool_choice="go"):
        jsonschema.validate(call["arguments"], parameters)
        json.loads(json.dumps(call["arguments"]), object_hook=seen.update)
    assert seen == keys


def chain(count, last):
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(count)}
    return {"$defs": links | {f"d{count}": last}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (chain(1500, {}), "2000 subschemas"),
        (chain(100, {}), "128 levels"),
        (chain(100, {"$ref": "#/$defs/d0"}), "128 levels"),
        ({"allOf": [{"required": [f"{i}.{j}" for j in range(100)]} for i in range(6)]}, "500 different keys"),
        ({"description": "a" * 300_000}, "262144 bytes"),
        ({"pattern": "a" * 5000}, "4000 characters"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": [1e20]}, "2.53 or more"),
        ({"$ref": "other.json"}, "points to nothing"),
        ({"enum": [2**53 + 1]}, "9007199254740993"),
        ({"type": "integer", "minimum": 2**53 + 1}, "minimum"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, "oneOf"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, 'the keyword "not"'),
    ],
)
def test_what_cannot_be_enforced_is_refused(answers, schema, words):
    with pytest.raises(SparkportError, match=words):
        answers(json_schema=schema)
