"""Inspects a tool's JSON schema, for call formats that don't write arguments as JSON."""

from collections.abc import Set
from typing import Any

from forerun.chat.tools import Json

_ANNOTATIONS = {"title", "description", "default", "examples", "nullable", "deprecated"}
_ANNOTATIONS |= {"$schema", "$comment", "$defs", "definitions"}
_MAX_EXPANSION_COUNT = 64  # References can form a cycle.


def has_only_keywords(schema: Json, keywords: Set[str]) -> bool:
    """Whether nothing but `keywords` constrains a value."""
    return schema.keys() - _ANNOTATIONS <= keywords


def list_alternatives(schema: Any, root: Json) -> list[Json]:
    """Expand references and unions. A value fits `schema` if it fits any schema returned."""
    pending = [schema]
    alternatives = []
    expansion_count = 0
    while pending:
        item = pending.pop()
        if not isinstance(item, dict):
            item = {"enum": []} if item is False else {}
        children = _expand_schema(item, root) if expansion_count < _MAX_EXPANSION_COUNT else None
        if children is None:
            alternatives.append(item)
        else:
            expansion_count += 1
            pending += reversed(children)
    return alternatives


def accepts_any_string(schema: Json) -> bool:
    return has_only_keywords(schema, {"type"}) and schema.get("type", "string") == "string"


def list_string_values(schema: Json) -> list[str]:
    """Return the values of a schema that only enumerates strings, or else an empty list."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    is_enumeration = has_only_keywords(schema, {"type", "const" if "const" in schema else "enum"})
    if not is_enumeration or schema.get("type", "string") != "string":
        return []
    is_strings = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return values if values and is_strings else []


def get_properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def rebase_references(schema: Any, base_pointer: str) -> Any:
    """Return `schema` with its local `$ref` values rewritten for embedding at `base_pointer`."""
    if isinstance(schema, list):
        return [rebase_references(item, base_pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased_schema = {key: rebase_references(value, base_pointer) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        rebased_schema["$ref"] = base_pointer + reference[1:]
    return rebased_schema


def _expand_schema(schema: Json, root: Json) -> list[Any] | None:
    match schema:
        case {"nullable": True}:  # transformers' notation for an optional type
            return [schema | {"nullable": False}, {"type": "null"}]
        case {"type": [*types]}:
            return [schema | {"type": name} for name in types]
        case {"anyOf": [*children]} if has_only_keywords(schema, {"anyOf"}):
            return children
        case {"$ref": str(reference)} if has_only_keywords(schema, {"$ref"}):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return None if target is None or not reference.startswith("#") else [target]
    return None
