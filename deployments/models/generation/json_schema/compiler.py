"""Compiles JSON Schemas to Lark rules.

llguidance's own `%json` fixes the order of properties, and rounds large numbers. Where either matters, objects, arrays
and unions are expanded here, and `%json` gets only the leaves and the keyword combinations that are not expanded.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from deployments.engine.decode.grammar import build_json_rule, get_schema_error, to_lark_literal
from deployments.engine.offload import raise_if_cancelled
from deployments.models.generation.json_schema import numbers
from deployments.models.generation.json_schema.normalization import DEFINITION_PREFIX, Schema, normalize_schema
from deployments.models.generation.json_schema.relaxation import relax_schema
from deployments.models.generation.json_schema.validation import SchemaValidator

_MAX_EXPANDED_CHARACTERS = 8 * 2**20  # of all the subschemas visited; nested unions expand exponentially
_PARAMETER_BITS = 64  # of a parametric rule in llguidance
_KEY_REGEX = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
_UNEXPANDED_KEYWORDS = {"patternProperties", "minProperties", "maxProperties"}


class _Member(NamedTuple):
    expression: str  # the key, the colon and the value
    is_required: bool


class SchemaCompiler:
    """Accumulates in `rules` the definitions that the expressions returned by `compile_schema` refer to."""

    def __init__(self) -> None:
        self.rules: list[str] = []
        self._rule_count = 0
        self._expanded_characters = 0
        self._leaf_rules: dict[str, str] = {}
        # The state of the schema that is being compiled.
        self._schema_rules: dict[str, str] = {}
        self._definitions: dict[str, Schema] = {}
        self._is_ordered = True

    def compile_schema(self, schema: dict[str, Any], *, strict: bool, optional_keywords: Collection[str] = ()) -> str:
        """Return a Lark expression for `schema`, or raise `ValueError`.

        With `strict`, properties keep the schema's order, and a keyword that cannot be enforced is an error unless it
        is in `optional_keywords`. Otherwise any order is accepted, and such a keyword is left to validation.
        """
        try:
            relaxed, removed_keywords = relax_schema(normalize_schema(schema))
            unenforced_keywords = removed_keywords.difference(optional_keywords)
            if strict and unenforced_keywords:
                raise ValueError(f"the grammar cannot enforce this use of {', '.join(sorted(unenforced_keywords))}")
            if strict and not numbers.has_large_number(relaxed):
                if error := get_schema_error(relaxed):
                    raise ValueError(error)
                return build_json_rule(relaxed)
            self._schema_rules = {}
            self._definitions = relaxed.pop("$defs")
            self._is_ordered = strict
            return self._compile(relaxed)
        except RecursionError:
            raise ValueError("$ref is nested too deeply") from None
        except (TypeError, OverflowError):
            raise ValueError("a keyword has a value of the wrong type") from None

    def _allocate_name(self) -> str:
        """Return an unused rule name."""
        self._rule_count += 1
        return f"json_{self._rule_count}"

    def _add_rule(self, expression: str, *, is_terminal: bool = False) -> str:
        """Define a rule or a terminal as `expression`, and return its name."""
        name = self._allocate_name().upper() if is_terminal else self._allocate_name()
        self.rules.append(f"{name}: {expression}")
        return name

    def _compile(self, schema: Schema) -> str:
        """Return the name of the rule for `schema`, defining it on first use. Raise ValueError past the size limit.

        The name is registered before the schema is expanded, so a schema may be recursive.
        """
        raise_if_cancelled()
        key = json.dumps(schema)
        self._expanded_characters += len(key)
        if self._expanded_characters > _MAX_EXPANDED_CHARACTERS:
            raise ValueError(f"the schema expands to over {_MAX_EXPANDED_CHARACTERS} characters")
        if key not in self._schema_rules:
            name = self._allocate_name()
            self._schema_rules[key] = name
            self.rules.append(f"{name}: {self._expand(schema)}")
        return self._schema_rules[key]

    def _expand(self, schema: Schema) -> str:
        """Return the Lark expression that is the body of the rule for `schema`."""
        if schema is False:
            raise ValueError("no value satisfies the schema")
        if schema is True:
            return self._compile_leaf({})
        if "enum" in schema or "const" in schema:
            return self._expand_enum(schema)
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword in schema:
                return self._expand_applicator(schema, keyword)
        type_name = schema.get("type", "object" if "properties" in schema else None)
        if type_name and isinstance(type_name, list):
            return " | ".join(self._compile({**schema, "type": name}) for name in type_name)
        if type_name == "object" and _UNEXPANDED_KEYWORDS.isdisjoint(schema):
            return self._expand_object(schema)
        if type_name == "array" and "prefixItems" not in schema and schema.get("items"):
            return self._expand_array(schema)
        if numbers.has_large_number([schema.get(keyword) for keyword in numbers.BOUND_KEYWORDS]):
            return self._expand_large_bounds(schema)
        return self._compile_leaf(schema)

    def _compile_leaf(self, schema: dict[str, Any]) -> str:
        """Return the name of a `%json` rule for `schema`, or for its type alone if llguidance rejects the schema."""
        if DEFINITION_PREFIX in json.dumps(schema):
            schema = {**schema, "$defs": self._definitions}
        rule = build_json_rule(schema, lenient=True)
        self._expanded_characters += len(rule)
        if rule not in self._leaf_rules:
            error = get_schema_error(schema, lenient=True)
            type_only = {"type": schema["type"]} if "type" in schema else {}
            if error is None:
                self._leaf_rules[rule] = self._add_rule(rule)
            elif schema == type_only:
                raise ValueError(error)
            else:
                self._leaf_rules[rule] = self._compile_leaf(type_only)
        return self._leaf_rules[rule]

    def _expand_enum(self, schema: dict[str, Any]) -> str:
        """Return a Lark expression for a schema with `enum` or `const`."""
        keyword = "const" if "const" in schema else "enum"
        values = [schema["const"]] if keyword == "const" else schema["enum"]
        siblings = {key: value for key, value in schema.items() if key != keyword}
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        is_string_enum = siblings == {"type": "string"} and all(isinstance(value, str) for value in values)
        if numbers.has_large_number(values):
            if any(map(numbers.is_rounded_integer, values)):
                raise ValueError(f"{keyword} has a number outside the 64-bit range")
            validator = SchemaValidator({**siblings, "$defs": self._definitions})
            texts = [text for text in texts if validator.find_violation(text) is None]
            if not texts:
                raise ValueError(f"no value of {keyword} satisfies the schema")
        elif not (is_string_enum and texts):  # string enums are common, and a terminal compiles faster than `%json`
            return self._compile_leaf(schema)
        return self._add_rule(" | ".join(map(to_lark_literal, texts)), is_terminal=True)

    def _expand_large_bounds(self, schema: dict[str, Any]) -> str:
        """Return a Lark expression for a numeric schema with a bound that float64 cannot represent exactly."""
        minimum, maximum = numbers.get_integer_bounds(schema)
        # True if the range lies entirely above 2**53 or entirely below -2**53.
        excludes_small_numbers = numbers.has_large_number([max(minimum or 0, 0), min(maximum or 0, 0)])
        is_plain_integer = schema.get("type") == "integer" and "multipleOf" not in schema
        if is_plain_integer or (excludes_small_numbers and schema.get("type") in ("integer", "number")):
            return self._add_rule(numbers.build_integer_terminal(minimum, maximum), is_terminal=True)
        large_bounds = {keyword for keyword in numbers.BOUND_KEYWORDS if numbers.has_large_number(schema.get(keyword))}
        return self._compile_leaf({key: value for key, value in schema.items() if key not in large_bounds})

    def _expand_applicator(self, schema: dict[str, Any], keyword: str) -> str:
        """Return a Lark expression for a schema whose `keyword` is `$ref`, `allOf`, `anyOf` or `oneOf`.

        The sibling keywords are merged into each subschema. The exclusivity of `oneOf` is left to validation.
        """
        siblings = {key: value for key, value in schema.items() if key != keyword}
        if keyword == "$ref":
            branches = [[self._definitions[schema[keyword].removeprefix(DEFINITION_PREFIX)]]]
        elif keyword == "allOf":
            branches = [[self._dereference(subschema) for subschema in schema[keyword]]]
        else:
            branches = [[subschema] for subschema in schema[keyword]]
        # False is the schema that no value satisfies. None means that a branch's schemas cannot be merged.
        merged = [_merge_schemas([siblings, *branch]) for branch in branches if False not in branch]
        if not merged or None in merged:
            return self._compile_leaf(schema)
        return " | ".join(self._compile(branch) for branch in merged if branch is not None)

    def _dereference(self, schema: Schema) -> Schema:
        """Return the target of `schema` if it is only a `$ref`, else `schema`."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            return self._definitions[schema["$ref"].removeprefix(DEFINITION_PREFIX)]
        return schema

    def _expand_array(self, schema: dict[str, Any]) -> str:
        """Return a Lark expression for an array schema with `items`."""
        min_items = int(schema.get("minItems", 0))
        max_items = schema.get("maxItems")
        if max_items == 0:
            return '"[" "]"'
        item = self._compile(schema["items"])
        max_repeats = "" if max_items is None else int(max_items) - 1
        repeats = "" if max_items == 1 else f'(", " {item}){{{max(min_items - 1, 0)},{max_repeats}}}'
        return f'"[" ({item} {repeats}){"" if min_items else "?"} "]"'

    def _expand_object(self, schema: dict[str, Any]) -> str:
        """Return a Lark expression for an object schema."""
        required = schema.get("required", [])
        if not isinstance(required, list):
            raise ValueError("required must be an array")
        required_names = set(required)
        additional = schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        for name in required:
            properties.setdefault(name, additional)
        keys = {name: to_lark_literal(json.dumps(name, ensure_ascii=False)) for name in properties}
        members = [
            _Member(f'{keys[name]} ": " {self._compile(subschema)}', name in required_names)
            for name, subschema in properties.items()
            if subschema is not False or name in required_names
        ]
        additional_member = None
        if additional is not False:
            exclusion = f" & ~({' | '.join(keys.values())})" if keys else ""
            key = self._add_rule(_KEY_REGEX + exclusion, is_terminal=True)
            additional_member = f'{key} ": " {self._compile(additional)}'
        if self._is_ordered or not members:
            return f'"{{" {self._add_ordered_members(members, additional_member)} "}}"'
        return f'"{{" {self._add_unordered_members(members, additional_member)} "}}"'

    def _add_ordered_members(self, members: list[_Member], additional_member: str | None) -> str:
        """Add rules that match an object's members in the order of `members`, and return the first rule's name."""
        # Build from the end. `head` matches the remaining members at the start, and `tail` after another member.
        head = '""'
        tail = '""'
        if additional_member:
            tail = self._add_rule(f'(", " {additional_member})*')
            head = self._add_rule(f"({additional_member} {tail})?")
        for member in reversed(members):
            head = self._add_rule(f"{member.expression} {tail}" + ("" if member.is_required else f" | {head}"))
            tail = self._add_rule(f'(", " {member.expression}){"" if member.is_required else "?"} {tail}')
        return head

    def _add_unordered_members(self, members: list[_Member], additional_member: str | None) -> str:
        """Add rules that match an object's members in any order, and return a reference to the first rule."""
        # The rule's parameter `_` is a bit mask of the members already written. Members past 64 are not tracked.
        members = sorted(members, key=lambda member: not member.is_required)
        tracked = members[:_PARAMETER_BITS]
        untracked = [member.expression for member in members[_PARAMETER_BITS:]]
        if additional_member:
            untracked.append(additional_member)
        required_count = sum(member.is_required for member in tracked)
        head = self._allocate_name()
        tail = self._allocate_name()
        alternatives = [
            f"{member.expression} {tail}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)
        ]
        alternatives += [f"{expression} {tail}::_" for expression in untracked]
        end_condition = f" %if is_ones([0:{required_count}])" if required_count else ""
        comma_condition = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
        self.rules.append(f"{head}::_ : {' | '.join(alternatives)}")
        self.rules.append(f'{tail}::_ : ""{end_condition} | ", " {head}::_{comma_condition}')
        return f"{head}::0x0" if required_count else self._add_rule(f'"" | {head}::0x0')


def _merge_schemas(schemas: list[Schema]) -> dict[str, Any] | None:
    """Return one schema equivalent to `allOf: schemas`, or None if their keywords cannot be merged.

    Boolean schemas are skipped, so the caller must exclude False.
    """
    merged: dict[str, Any] = {}
    for schema in schemas:
        if isinstance(schema, bool):
            continue
        if _restricts_members(merged, schema) or _restricts_members(schema, merged):
            return None
        for keyword, value in schema.items():
            if merged.setdefault(keyword, value) == value:
                continue
            if keyword in ("required", "allOf"):
                merged[keyword] = merged[keyword] + value
            elif keyword == "properties":
                shared_names = merged[keyword].keys() & value.keys()
                conjunctions = {name: {"allOf": [merged[keyword][name], value[name]]} for name in shared_names}
                merged[keyword] = merged[keyword] | value | conjunctions
            else:
                return None
    return merged


def _restricts_members(schema: dict[str, Any], other: dict[str, Any]) -> bool:
    """Return whether `additionalProperties` or `items` of `schema` applies to members that `other` lists."""
    if "items" in schema and "prefixItems" in other:
        return True
    lists_new_names = other.get("properties", {}).keys() - schema.get("properties", {}).keys()
    return "additionalProperties" in schema and bool(lists_new_names or "patternProperties" in other)
