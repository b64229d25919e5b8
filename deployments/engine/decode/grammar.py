"""Compiles grammars for constrained decoding. They are written in llguidance's Lark dialect."""

import json
from functools import cached_property
from typing import Any, NamedTuple

from deployments.common.errors import BadRequestError
from deployments.engine.tokenizer import TextTokenizer
from deployments.schemas.generation.sampling import Constraint

_MAX_GRAMMAR_BYTES = 256 * 1024
_MAX_ESCAPED_GRAMMAR_BYTES = 2 * _MAX_GRAMMAR_BYTES  # after JSON encoding
_MAX_ERROR_LENGTH = 300
# With flexible whitespace, a small model may emit spaces indefinitely.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar(NamedTuple):
    matcher: Any  # an llguidance.LLMatcher in its initial state
    field: str  # the request field that errors name
    has_free_text: bool = False  # if so, a stop string may end the output


def build_json_rule(schema: dict[str, Any], *, lenient: bool = False) -> str:
    """Return the Lark expression for JSON that matches `schema`, overriding the schema's own `x-guidance`.

    With `lenient`, llguidance approximates the keywords that it cannot enforce.
    """
    options = {**_JSON_STYLE, "lenient": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"


def get_schema_error(schema: dict[str, Any], *, lenient: bool = False) -> str | None:
    """Return the reason why llguidance cannot compile `schema`, or None if it can."""
    from llguidance import LLMatcher

    rule = build_json_rule(schema, lenient=lenient)
    _check_grammar_size(len(rule), _MAX_ESCAPED_GRAMMAR_BYTES)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return _truncate_error(messages[0]) if is_error else None


def to_lark_literal(text: str) -> str:
    """Return the Lark string literal that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False)


def _convert_to_lark(constraint: Constraint) -> str:
    """Return the Lark grammar for a Lark, choice, regex or GBNF constraint."""
    import llguidance

    if constraint.kind == "lark":
        return str(constraint.value)
    if constraint.kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(to_lark_literal, constraint.value))}"
    _check_grammar_size(len(constraint.value), _MAX_GRAMMAR_BYTES)
    if constraint.kind == "regex":
        # `\d` would otherwise match the digits of every script, which few number parsers accept.
        return f"start: /{llguidance.regex_to_lark(constraint.value, use_ascii='d')}/"
    from llguidance.gbnf_to_lark import any_to_lark

    return any_to_lark(constraint.value)


def _check_grammar_size(size: int, max_size: int) -> None:
    """Raise ValueError if `size` exceeds `max_size`. The message always states `_MAX_GRAMMAR_BYTES`."""
    if size > max_size:
        raise ValueError(f"the grammar is over the limit of {_MAX_GRAMMAR_BYTES} bytes")


def _truncate_error(message: str) -> str:
    """Return the first line of `message`, cut to `_MAX_ERROR_LENGTH` characters."""
    return message.partition("\n")[0][:_MAX_ERROR_LENGTH]


class GrammarCompiler:
    """Compiles grammars for one tokenizer. llguidance is imported on first use, so plain decoding runs without it."""

    def __init__(self, tokenizer: TextTokenizer, vocab_size: int, stop_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids

    @cached_property
    def _ll_tokenizer(self) -> Any:
        """llguidance's copy of the tokenizer, in which exactly the control tokens are special."""
        from llguidance import LLTokenizer

        tokenizer_json = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in tokenizer_json["added_tokens"]:  # a grammar's text never matches a special token
            token["special"] = token["id"] in self._tokenizer.control_ids
        vocab_size = max(self._vocab_size, self._tokenizer.backend_tokenizer.get_vocab_size())
        return LLTokenizer(json.dumps(tokenizer_json), vocab_size, self._stop_ids)

    def load(self) -> None:
        """Build llguidance's tokenizer now. The first call takes up to a few seconds."""
        _ = self._ll_tokenizer

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the token's raw bytes. They may be an incomplete character, which the tokenizer decodes to U+FFFD."""
        if token_id in self._tokenizer.control_ids:
            return str(self._tokenizer.backend_tokenizer.id_to_token(token_id)).encode()
        return self._ll_tokenizer.decode_bytes([token_id])

    def compile(
        self, lark: str, field: str, constraint: Constraint | None = None, has_free_text: bool = False
    ) -> Grammar:
        """Compile the grammar `lark`. Raise BadRequestError, naming the request's `field`, if it is invalid.

        `lark` may refer to `constraint` as `@constraint`. A JSON constraint must already be converted to Lark.
        """
        from llguidance import LLMatcher

        try:
            grammars = [{"lark_grammar": lark}]
            if constraint:
                grammars.append({"name": "constraint", "lark_grammar": _convert_to_lark(constraint)})
            grammar_json = json.dumps({"grammars": grammars})
            _check_grammar_size(len(grammar_json), _MAX_ESCAPED_GRAMMAR_BYTES)
            matcher = LLMatcher(self._ll_tokenizer, grammar_json, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except Exception as error:  # the GBNF parser raises its own exception types
            raise BadRequestError(f"{field}: {_truncate_error(str(error))}") from None
        return Grammar(matcher, field, has_free_text)
