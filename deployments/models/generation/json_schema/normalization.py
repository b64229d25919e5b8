"""Rewrites a schema of any draft as draft 2020-12, without annotations and with every `$ref` target in `$defs`."""

from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

Schema = dict[str, Any] | bool
DEFINITION_PREFIX = "#/$defs/"
UNRESOLVED_REFERENCE = DEFINITION_PREFIX + "unresolved"  # replaces a remote, dangling or dynamic reference

_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas"}
_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SUBSCHEMA_KEYWORDS = {
    "additionalProperties",
    "contains",
    "else",
    "if",
    "items",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_ASSERTION_KEYWORDS = {*Draft202012Validator.VALIDATORS, "then", "else", "minContains", "maxContains"}


def map_subschemas(schema: dict[str, Any], transform: Callable[[Any], Schema]) -> dict[str, Any]:
    """Return a copy of `schema` with `transform` applied to each direct subschema, excluding `$defs`."""
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAP_KEYWORDS:
            if not isinstance(value, dict):
                raise ValueError(f"{keyword} must be an object")
            result[keyword] = {name: transform(subschema) for name, subschema in value.items()}
        elif keyword in _LIST_KEYWORDS:
            if not isinstance(value, list):
                raise ValueError(f"{keyword} must be an array")
            result[keyword] = [transform(subschema) for subschema in value]
        elif keyword in _SUBSCHEMA_KEYWORDS:
            result[keyword] = transform(value)
    return result


def normalize_schema(root: dict[str, Any]) -> dict[str, Any]:
    """Return `root` as draft 2020-12, or raise `ValueError` if it is malformed. No remote `$ref` is fetched."""
    specification = specification_with(str(root.get("$schema")), default=DRAFT202012)
    definitions: dict[str, Schema] = {}
    definition_names: dict[int, str] = {}

    def resolve_reference(reference: str, resolver: Any) -> str:
        """Add the target of `reference` to `definitions`, and return the new `$ref` value."""
        try:
            target = resolver.lookup(reference)
        except Unresolvable:
            return UNRESOLVED_REFERENCE
        if id(target.contents) not in definition_names:
            name = str(len(definition_names))
            definition_names[id(target.contents)] = name
            definitions[name] = normalize_subschema(target.contents, target.resolver)
        return DEFINITION_PREFIX + definition_names[id(target.contents)]

    def normalize_subschema(schema: Any, resolver: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError("a subschema must be an object or a boolean")
        if schema.get("not") in ({}, True):
            return False
        resolver = resolver.in_subresource(specification.create_resource(schema))
        result = map_subschemas(_upgrade_keywords(schema), lambda subschema: normalize_subschema(subschema, resolver))
        if "$ref" in result:
            result["$ref"] = resolve_reference(result["$ref"], resolver)
        if "$dynamicRef" in schema or "$recursiveRef" in schema:
            result["$dynamicRef"] = UNRESOLVED_REFERENCE
        return result

    try:
        normalized = normalize_subschema(root, Registry().resolver_with_root(specification.create_resource(root)))
    except (AttributeError, TypeError):
        raise ValueError("$ref, $id, $defs or dependencies has a value of the wrong type") from None
    if not isinstance(normalized, dict):
        raise ValueError("no value satisfies the schema")
    return {**normalized, "$defs": definitions}


def _upgrade_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """Translate the keywords of drafts 4 to 7, and drop those that assert nothing."""
    result = {keyword: value for keyword, value in schema.items() if keyword in _ASSERTION_KEYWORDS}
    if isinstance(result.get("items"), list):
        result["prefixItems"] = result["items"]
        result["items"] = schema.get("additionalItems", True)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(result.get(exclusive), bool):
            is_exclusive = result.pop(exclusive)
            if is_exclusive and inclusive in result:
                result[exclusive] = result.pop(inclusive)
    for name, dependency in schema.get("dependencies", {}).items():
        keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
        result[keyword] = {**result.get(keyword, {}), name: dependency}
    if result.get("uniqueItems") is False:
        del result["uniqueItems"]
    return result
