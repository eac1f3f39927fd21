"""Rewrite a JSON schema as one that llguidance can safely enforce, and whose every instance fits the original."""

import json
import re
from typing import Any, NoReturn

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.language.json_schema import as_dict, as_list, resolve

Schema = dict[str, Any]

# llguidance recurses on the native stack, where going too deep ends the process.
MAX_DEPTH, MAX_PARTS, MAX_DEFINITIONS, MAX_KEYS, MAX_KEY_PATTERNS = 128, 2000, 500, 500, 32
MAX_TEXT, MAX_BYTES = 4000, 256 * 1024
_EXACT = 2**53 - 1  # it holds numbers as doubles
_HAIR = 1e-9

_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "not"}
_MANY = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}
_NAMED = {"properties", "patternProperties"}
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_KEPT = {"type", "enum", "const", "required", "pattern", "format", "multipleOf", *_LOWER, *_UPPER, *_COUNTS}
# These are refused unless they are empty or false. Any keyword that is not named here constrains nothing.
_UNENFORCED = {"uniqueItems", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
# llguidance has no look-ahead. These open zod's and pydantic's patterns, and a second pattern can do their work.
_LOOK_AHEADS = {
    r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.?)*$",
    r"^(?=.{1,253}\.?$)": r"^.{1,253}$",
    r"^(?!^[-+.]*$)": r"[^-+.]",
}


def enforceable(schema: Schema, closed: bool = False) -> Schema:
    """Return the rewritten schema.

    With `closed`, as for a tool's arguments, objects get only the keys that it names.
    """
    if len(json.dumps(schema, ensure_ascii=False).encode(errors="replace")) > MAX_BYTES:
        _refuse(f"it is larger than {MAX_BYTES} bytes")
    rewriter = _Rewriter(schema)
    rewritten = {"allOf": [rewriter.rewrite_all()]}
    if closed:
        rewritten["allOf"].append(_close(rewriter.parts, _in_place(rewritten, rewriter.definitions)))
    return rewritten | {"$defs": rewriter.definitions}


def _refuse(cause: str) -> NoReturn:
    raise SparkportError(f"The JSON schema cannot be enforced: {cause}. Correct or simplify it.")


class _Rewriter:
    """A pass that makes each `$ref`'s target a numbered definition, so that llguidance sees only what was checked."""

    def __init__(self, root: Schema) -> None:
        self._root, self._targets = root, [root]
        self._depths, self._links = list[int](), list[set[int]]()
        self.parts: list[Schema] = []
        self.definitions: dict[str, Any] = {}

    def rewrite_all(self) -> Any:
        for number, target in enumerate(self._targets):  # the list grows meanwhile
            self._depths.append(0)
            self._links.append(set())
            self.definitions[str(number)] = self._rewrite(target, 1)
        if _longest_path(self._depths, self._links) > MAX_DEPTH:
            _refuse(f"through its $refs, it is more than {MAX_DEPTH} levels deep")
        patterns = {pattern for part in self.parts for pattern in as_dict(part.get("patternProperties"))}
        if len(_keys(self.parts)) > MAX_KEYS or len(patterns) > MAX_KEY_PATTERNS:
            _refuse(f"it names more than {MAX_KEYS} different keys, or more than {MAX_KEY_PATTERNS} patterns for keys")
        return self.definitions["0"]

    def _rewrite(self, original: Any, depth: int) -> Any:
        self._depths[-1] = max(self._depths[-1], depth)
        self.parts.append(schema := Schema())
        if depth > MAX_DEPTH or len(self.parts) > MAX_PARTS:
            _refuse(f"it is more than {MAX_DEPTH} levels deep, or has more than {MAX_PARTS} subschemas")
        if not isinstance(original, dict):
            return original
        _check(original)
        for key, value in original.items():
            if key in _NAMED and isinstance(value, dict):
                schema[key] = {name: self._rewrite(part, depth + 1) for name, part in value.items()}
            elif key in _MANY and isinstance(value, list):
                schema[key] = [self._rewrite(part, depth + 1) for part in value]
            elif key in _ONE:
                schema[key] = self._rewrite(self._followed(value) if key == "propertyNames" else value, depth + 1)
            elif key in _KEPT | _NAMED | _MANY and (key != "format" or value in _FORMATS):
                schema[key] = value
        if "$ref" in original:
            schema["$ref"] = f"#/$defs/{self._number(original['$ref'])}"
        if tags := self._tags(as_list(original.get("oneOf"))):
            schema["required"] = list(dict.fromkeys([*as_list(schema.get("required")), *tags]))
        for step in (_exact_bounds, _constants_as_any_of, _without_look_ahead, _without_property_names):
            step(schema)
        if "not" in schema and (negated := schema.pop("not")) is not False:
            return False if negated in (True, {}) else _refuse('it uses the keyword "not"')
        return schema

    def _number(self, reference: Any) -> int:
        if (target := resolve(reference, self._root)) is None:
            _refuse(f"the $ref {reference!r:.80} points to nothing within it")
        number = next((at for at, known in enumerate(self._targets) if known is target), len(self._targets))
        self._targets[number : number + 1] = [target]
        self._links[-1].add(number)
        return number

    def _followed(self, schema: Any) -> Any:
        lone = as_dict(schema).keys() == {"$ref"}
        return (lone and resolve(schema["$ref"], self._root)) or schema

    def _tags(self, branches: list[Any]) -> list[str]:
        """Return the key whose constant tells the branches apart. With a default it is optional, and then does not."""
        tags = [
            {key: part["const"] for key, part in as_dict(branch.get("properties")).items() if "const" in as_dict(part)}
            for branch in map(as_dict, map(self._followed, branches))
        ]
        shared = [key for key in tags[0] if all(key in other for other in tags)] if tags else []
        return [key for key in shared if len({repr(tag[key]) for tag in tags}) == len(tags)][:1]


def _check(schema: Schema) -> None:
    """Refuse what one subschema has that cannot be enforced."""
    unenforced = [key for key in schema if key in _UNENFORCED and schema[key]]
    unenforced += [key for key in schema if key.startswith("unevaluated") and schema[key] not in ({}, True)]
    unenforced += ["if"] * ("if" in schema and ("then" in schema or "else" in schema))
    unenforced += ["contains"] * ("contains" in schema)
    # The same key could be written twice, and would count once.
    free_keys = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if free_keys and isinstance(least := schema.get("minProperties"), int | float):
        unenforced += ["minProperties with free keys"] * (least > max(1, len(as_list(schema.get("required")))))
    if unenforced:
        _refuse(f"it uses {unenforced[0]}")
    if not all(isinstance(key, str) for key in as_list(schema.get("required"))):
        _refuse("required must be a list of keys")
    values = [schema.get("const"), schema.get("pattern"), *_keys([schema]), *as_dict(schema.get("patternProperties"))]
    for text in map(json.dumps, [*values, *as_list(schema.get("enum"))]):
        if len(text) > MAX_TEXT:
            _refuse(f"a key, a value or a pattern is longer than {MAX_TEXT} characters")
        json.loads(text, parse_int=_check_exact, parse_float=_check_exact)


def _check_exact(number: str) -> None:
    if abs(float(number)) > _EXACT:
        _refuse(f"it asks for {number:.40}, which is 2^53 or more")


def _keys(schemas: list[Schema]) -> dict[str, bool]:
    """Return the keys that the schemas name, as `properties` that may have any value."""
    return {key: True for s in schemas for key in (*as_dict(s.get("properties")), *as_list(s.get("required")))}


def _exact_bounds(schema: Schema) -> None:
    """Narrow the bounds to those that a double holds exactly, as for a 64-bit integer."""
    for keys, sign in ((_UPPER, 1), (_LOWER, -1)):
        for key in (key for key in keys if isinstance(schema.get(key), int | float) and abs(schema[key]) > _EXACT):
            if schema[key] * sign < 0:
                _refuse(f"its {key} allows only numbers of 2^53 or more")
            schema[key] = sign * _EXACT
        # llguidance lets a whole exclusive bound itself through, if the other bound is less than 1 away.
        if type(schema.get(keys[1])) in (int, float) and schema[keys[1]] % 1 == 0 and schema.get("type") != "integer":
            schema[keys[1]] -= sign * _HAIR
    if isinstance(step := schema.get("multipleOf"), int | float) and not 0 < step <= _EXACT:
        _refuse("multipleOf must be above 0 and below 2^53")


def _constants_as_any_of(schema: Schema) -> None:
    """Rewrite a `oneOf` of different constants as `anyOf`, since llguidance does not see that numbers differ."""
    branches = as_list(schema.get("oneOf"))
    constants = [branch["const"] for branch in branches if "const" in as_dict(branch)]
    if branches and "anyOf" not in schema and sum(map(constants.count, constants)) == len(constants) == len(branches):
        schema["anyOf"] = schema.pop("oneOf")


def _without_look_ahead(schema: Schema) -> None:
    for opening, equivalent in _LOOK_AHEADS.items():
        if isinstance(pattern := schema.get("pattern"), str) and pattern.startswith(opening):
            schema["pattern"] = "^" + pattern.removeprefix(opening)
            schema["allOf"] = [*as_list(schema.get("allOf")), {"pattern": equivalent}]


def _without_property_names(schema: Schema) -> None:
    """Say what `propertyNames` says with the keywords that llguidance has."""
    names, values = schema.pop("propertyNames", True), schema.get("additionalProperties", True)
    rules = {key: value for key, value in as_dict(names).items() if (key, value) != ("type", "string")}
    if names is not False and not rules:
        return
    keys = as_list(rules.get("enum")) or ([rules["const"]] if "const" in rules else [])
    if schema.keys() & _NAMED:
        _refuse("it has propertyNames beside properties")
    if rules and rules.keys() <= {"minLength", "maxLength"}:
        schema["patternProperties"] = {f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$": values}
    elif rules == {"format": "uuid"} or rules.keys() == {"pattern"}:
        schema["patternProperties"] = {str(rules.get("pattern", _UUID)): values}
    elif len(rules) == 1 and keys:
        listed = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", key) for key in keys if isinstance(key, str))
        schema["patternProperties"] = {f"^({'|'.join(listed)})$": values}
    elif rules:
        _refuse("its propertyNames is more than a list, a pattern or a length")
    schema["additionalProperties"] = False


def _longest_path(depths: list[int], links: list[set[int]]) -> int:
    """Bound how deep a walk can go that enters no definition twice. Those in a cycle all count."""
    if len(depths) > MAX_DEFINITIONS:
        _refuse(f"it refers to more than {MAX_DEFINITIONS} definitions")
    reach = [{number, *linked} for number, linked in enumerate(links)]
    for via, beyond in enumerate(reach):
        for reached in (reached for reached in reach if via in reached):
            reached |= beyond
    longest: dict[int, int] = {}
    for number in sorted(range(len(reach)), key=lambda number: len(reach[number])):
        cycle = {other for other in reach[number] if number in reach[other]}
        below = max((longest[other] for other in reach[number] - cycle), default=0)
        longest[number] = sum(depths[other] for other in cycle) + below
    return longest[0]


def _in_place(root: Schema, definitions: Schema) -> list[Schema]:
    """Return the subschemas that describe the same value as `root`."""
    found, seen = [root], set()
    for schema in found:
        parts = [part for key in ("allOf", "anyOf", "oneOf") for part in as_list(schema.get(key))]
        for part in (*parts, definitions.get(schema.get("$ref", "").rpartition("/")[2])):
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def _close(parts: list[Schema], at_the_root: list[Schema]) -> Schema:
    """Forbid the keys that no part names, and return what the root must fit too. An explicit rule stands."""

    def names_only(schemas: list[Schema]) -> Schema:
        if any(schema.keys() & {"additionalProperties", "patternProperties"} for schema in schemas):
            return {}
        return {"properties": _keys(schemas), "additionalProperties": False}

    # Where several parts describe one object, closing one of them would forbid the keys of the others.
    combining = {"properties", "$ref", "allOf", "anyOf"}
    if not any("oneOf" in s or len(s.keys() & combining) > 1 or len(as_list(s.get("allOf"))) > 1 for s in parts):
        for schema in parts:
            if as_dict(schema.get("properties")) and (rule := names_only([schema])):
                schema |= rule | {"properties": rule["properties"] | schema["properties"]}
    return {"type": "object"} | names_only(at_the_root)
