"""The schema compiler and the output validator, with the jsonschema library as the oracle."""

import itertools
import json
import random
import socket
import threading
import time

import jsonschema
import pytest

from deployments.models.generation.json_schema.compiler import SchemaCompiler
from deployments.models.generation.json_schema.validation import SchemaValidator

llguidance = pytest.importorskip("llguidance")

LARGE_ID = 1234567890123456789
INTEGER = {"type": "integer"}
POINT = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}, "required": ["x"], "additionalProperties": False}
POINTS = [{}, {"x": 1}, {"y": 2}, {"y": 2, "x": 1}, {"x": 1, "y": 2}, {"z": 3, "x": 1}, {"y": 2, "z": 3, "x": 1}]
POINTS += [{"x": "a"}, {"x": 1, "z": "a"}, None]


def compile_acceptor(schema, strict=False):
    compiler = SchemaCompiler()
    expression = compiler.compile_schema(schema, strict=strict)
    tokenizer = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(tokenizer, "\n".join([f"start: {expression}", *compiler.rules]), log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def is_accepted(text):
        copy = matcher.deep_copy()
        return copy.consume_tokens(list(text.encode())) and copy.is_accepting()

    return is_accepted


def assert_grammar_matches_oracle(schema, values, strict=False):
    is_accepted = compile_acceptor(schema, strict)
    oracle = jsonschema.validators.validator_for(schema)(schema)
    validator = SchemaValidator(schema)
    for value in values:
        text = json.dumps(value)
        assert is_accepted(text) == oracle.is_valid(value), text
        assert (validator.find_violation(text) is None) == oracle.is_valid(value), text


@pytest.mark.parametrize(
    "schema",
    [
        POINT,
        {**POINT, "required": []},
        {**POINT, "additionalProperties": INTEGER},
        {**POINT, "type": ["object", "null"]},
        {**POINT, "properties": {"x": INTEGER, "y": {"not": {}}}},
        {"$ref": "#/definitions/point", "definitions": {"point": POINT}},
        {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}], "$defs": {"point": POINT}},
        {
            "type": "object",
            "allOf": [{"properties": {"x": INTEGER}}, {"properties": {"y": INTEGER}, "required": ["y"]}],
        },
        {**POINT, "required": [], "anyOf": [{"required": ["x"]}, {"required": ["y"]}]},
    ],
)
def test_grammar_accepts_exactly_the_valid_objects_in_any_order(schema):
    assert_grammar_matches_oracle(schema, POINTS)


@pytest.mark.parametrize("bounds", [{}, {"minItems": 2}, {"maxItems": 1}, {"minItems": 1, "maxItems": 2}])
def test_arrays_of_objects_accept_any_order(bounds):
    values = [[point] * length for point in POINTS for length in range(4)]
    assert_grammar_matches_oracle({"type": "array", "items": POINT, **bounds}, values)


def test_recursive_schema_accepts_any_order_without_duplicate_keys():
    schema = {"type": "object", "properties": {"id": INTEGER, "next": {"$ref": "#"}}, "required": ["id"]}
    assert_grammar_matches_oracle(schema, [{"next": {"next": {"id": 3}, "id": 2}, "id": 1}, {"next": {}, "id": 1}])
    assert not compile_acceptor(schema)('{"id": 1, "id": 1}')


def test_object_with_over_64_properties_accepts_any_order():
    properties = {f"p{index}": {"type": "integer", "maximum": index} for index in range(300)}
    schema = {**POINT, "properties": properties, "required": ["p299"]}
    assert_grammar_matches_oracle(schema, [dict.fromkeys(reversed(properties), 0), {"p0": 0}, {"p299": 300}])


@pytest.mark.parametrize("strict", [False, True])
def test_large_integer_bounds_are_exact(strict):
    rng = random.Random(0)
    bounds = [-(2**63), -LARGE_ID, 0, LARGE_ID, 10**19]
    values = [bound + offset for bound in bounds for offset in (-1, 0, 1)]
    values += [rng.randrange(-(2**64), 2**64) for _ in range(5)]
    schemas = [{"minimum": lower, "maximum": upper} for lower, upper in itertools.combinations(bounds, 2)]
    schemas += [{keyword: bound} for keyword in ("exclusiveMinimum", "exclusiveMaximum") for bound in bounds]
    schemas += [{"enum": [LARGE_ID, 7, 0], "minimum": 1}, {"const": 2**64 - 1}]
    for schema in schemas:
        assert_grammar_matches_oracle({**INTEGER, **schema}, values, strict)


def test_strict_schema_with_large_integer_keeps_property_order():
    schema = {**POINT, "properties": {"y": {"enum": [2, LARGE_ID]}, "x": INTEGER}}
    is_accepted = compile_acceptor(schema, strict=True)
    assert [point for point in POINTS if is_accepted(json.dumps(point))] == [{"x": 1}, {"y": 2, "x": 1}]
    assert not is_accepted('{"x": 1, "y": 2}')


def test_string_enum_with_escapes_is_exact():
    values = ['a"b', "a\\b", "a\nb", "a", "ab", ""]
    assert_grammar_matches_oracle({"type": "string", "enum": values}, [*values, "b", 1])


def test_draft_4_keywords_are_enforced():
    item = {"type": "number", "minimum": 1, "exclusiveMinimum": True}
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "items": [item], "additionalItems": False}
    assert_grammar_matches_oracle(schema, [[1], [2], [2, 2]])


def test_multiple_of_uses_decimal_arithmetic():
    validator = SchemaValidator({"multipleOf": 0.01})
    assert validator.find_violation("0.07") is None
    assert "multipleOf" in validator.find_violation("0.075").summary


def test_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        schema = {"properties": {"a": {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}}}
        assert compile_acceptor(schema)('{"a": 1}')
        assert SchemaValidator(schema).find_violation("{}") is None
        assert "$ref" in SchemaValidator(schema).find_violation('{"a": 1}').summary
        with pytest.raises(ValueError, match=r"\$ref"):
            compile_acceptor(schema, strict=True)
        with pytest.raises(BlockingIOError):
            server.accept()


BACKTRACKING_PATTERN = "^(?=a)(a|aa)+$"
EXPONENTIAL_DEFINITIONS = {str(index): {"allOf": [{"$ref": f"#/$defs/{index + 1}"}] * 2} for index in range(40)}


@pytest.mark.parametrize(
    "schema",
    [
        {"$schema": "http://json-schema.org/draft-07/schema#", "propertyNames": {"pattern": BACKTRACKING_PATTERN}},
        {"additionalProperties": False, "patternProperties": {BACKTRACKING_PATTERN: True}},
        {"unevaluatedProperties": False, "patternProperties": {BACKTRACKING_PATTERN: True}},
        {"propertyNames": {"pattern": "(?=a)((a{9999}){9999}){9999}"}},
        {"$ref": "#/$defs/0", "$defs": {**EXPONENTIAL_DEFINITIONS, "40": {"type": "object"}}},
    ],
)
def test_validation_time_is_bounded(schema, monkeypatch):
    monkeypatch.setattr("deployments.models.generation.json_schema.validation._TIMEOUT_S", 0.1)
    violation = SchemaValidator(schema).find_violation(json.dumps({"a" * 80 + "!": 1}))
    assert "cannot be validated" in violation.summary


def test_backtracking_pattern_does_not_block_other_threads():
    validator = SchemaValidator({"pattern": BACKTRACKING_PATTERN})
    thread = threading.Thread(target=validator.find_violation, args=[json.dumps("a" * 80 + "!")])
    thread.start()
    wakeup_count = 0
    while thread.is_alive():
        time.sleep(0.005)
        wakeup_count += 1
    assert wakeup_count > 10
