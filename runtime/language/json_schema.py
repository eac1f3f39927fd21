"""The little of JSON Schema that reading an argument needs: references, and the types that a value may have."""

from typing import Any
from urllib.parse import unquote

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def resolve(reference: Any, root: Any) -> Any:
    """Return the schema that a `$ref` points to within `root`, or None if there is none."""
    if not isinstance(reference, str):
        return None
    base, _, fragment = unquote(reference).partition("#")
    definitions = [found for key in ("$defs", "definitions") for found in as_dict(root.get(key)).values()]
    for key, name in (("$id", base), ("$anchor", "" if fragment.startswith("/") else fragment)):
        if name:
            root = next((found for found in (root, *definitions) if as_dict(found).get(key) == name), None)
    for step in fragment.split("/")[1:]:
        items = {str(at): item for at, item in enumerate(root)} if isinstance(root, list) else as_dict(root)
        root = items.get(step.replace("~1", "/").replace("~0", "~"))
    return root


def allows(root: dict[str, Any], key: str, value: Any) -> bool:
    """Return whether an object of the schema `root` may have this value under `key`, by types and listed values."""
    kind, known = _TYPES.get(type(value), "object"), dict[tuple[int, bool], bool]()
    kinds = {kind, "number"} if kind == "integer" else {kind}
    if kind == "number" and value.is_integer():
        kinds.add("integer")

    def fits(schema: Any, is_value: bool) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        if (place := (id(schema), is_value)) not in known:
            known[place] = True  # for a schema that refers to itself
            needed = [*as_list(schema.get("allOf")), resolve(schema.get("$ref"), root)]
            choices = [as_list(schema.get(name)) or [True] for name in ("anyOf", "oneOf")]
            known[place] = (
                (takes_value if is_value else takes_key)(schema)
                and all(fits(part, is_value) for part in needed)
                and all(any(fits(part, is_value) for part in parts) for parts in choices)
            )
        return known[place]

    def takes_key(schema: dict[str, Any]) -> bool:
        return fits(as_dict(schema.get("properties")).get(key, schema.get("additionalProperties")), True)

    def takes_value(schema: dict[str, Any]) -> bool:
        types = as_list(schema.get("type")) or [schema.get("type", kind)]
        listed = [schema["const"]] if "const" in schema else as_list(schema.get("enum")) or [value]
        typed = any(name in types for name in kinds) and value in listed
        return typed or (value is None and schema.get("nullable") is True)

    return fits(root, False)


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
