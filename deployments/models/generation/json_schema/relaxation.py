"""Removes from a normalized schema the keywords that llguidance cannot enforce."""

from typing import Any

from deployments.engine.decode.grammar import get_schema_error
from deployments.models.generation.json_schema.normalization import UNRESOLVED_REFERENCE, Schema, map_subschemas

_UNSUPPORTED_KEYWORDS = {
    "$dynamicRef",
    "contains",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
}


def is_enforceable(keyword: str, value: Any) -> bool:
    """Return whether llguidance can enforce the JSON Schema `keyword` with this `value`."""
    if keyword == "$ref":
        return bool(value != UNRESOLVED_REFERENCE)
    if keyword == "patternProperties":
        return get_schema_error({keyword: dict.fromkeys(value, True)}) is None
    if keyword in ("pattern", "format", "multipleOf"):
        return get_schema_error({keyword: value}) is None
    return keyword not in _UNSUPPORTED_KEYWORDS


def relax_schema(root: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return a schema that accepts every value that `root` accepts, and the keywords that were removed."""
    removed_keywords: set[str] = set()

    def relax_subschema(schema: Schema) -> Any:
        if isinstance(schema, bool):
            return schema
        result = {keyword: value for keyword, value in schema.items() if is_enforceable(keyword, value)}
        removed_keywords.update(schema.keys() - result.keys())
        if "patternProperties" in schema and "patternProperties" not in result:
            result.pop("additionalProperties", None)  # it would now apply to the keys that the patterns match
        return map_subschemas(result, relax_subschema)

    relaxed = relax_subschema(root)
    relaxed["$defs"] = {name: relax_subschema(definition) for name, definition in root["$defs"].items()}
    return relaxed, removed_keywords
