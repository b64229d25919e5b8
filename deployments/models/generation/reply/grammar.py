"""The grammar of a chat reply: optional reasoning, then content or tool calls whose arguments match their schemas."""

import re

from deployments.common.errors import BadRequestError
from deployments.engine.decode.grammar import Grammar, GrammarCompiler, to_lark_literal
from deployments.models.generation.json_schema.compiler import SchemaCompiler
from deployments.models.generation.reply.format import MARKER_PATTERN, ReplyFormat
from deployments.schemas.generation.chat import ChatRequest
from deployments.schemas.generation.sampling import Constraint
from deployments.schemas.generation.tools import FunctionDefinition

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)


def compile_reply_grammar(
    request: ChatRequest, reply_format: ReplyFormat, grammars: GrammarCompiler, in_reasoning: bool
) -> Grammar | None:
    """Return the grammar for the tools and the structured output of `request`, or None if it has neither."""
    tools = request.callable_tools
    constraint = None if request.requires_tool_call else request.constraint
    if not tools and not constraint:
        return None
    allows_free_text = not request.requires_tool_call and not constraint

    rules = ["TEXT: /(?s:.+)/"]
    alternatives = ["@constraint"] if constraint else []
    if tools:
        allows_parallel = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        rules += _build_call_rules(tools, reply_format, allows_parallel, has_constraint=bool(constraint))
        alternatives.append("calls")
    if allows_free_text:
        # A call that starts with text must start the reply. One that starts with a control token may follow content.
        leading_text = MARKER_PATTERN.split(reply_format.call_format.prefix)[0]
        if leading_text:
            rules.append(f"PROSE: TEXT & ~(/\\s*/ {to_lark_literal(leading_text)} TEXT?)")
            alternatives.append("PROSE")
        else:
            rules.append("PROSE: TEXT")
            alternatives.append("PROSE calls?")
    reasoning = ""
    if reply_format.reasoning_token_ids and (in_reasoning or tools):
        reasoning = _build_reasoning_expression(reply_format, in_reasoning, allows_free_text)
    rules.append(f"start: {reasoning} ({' | '.join(alternatives)})")

    field_names = ["tools"] if tools else []
    if constraint:
        field_names.append(constraint.field)
        constraint = compile_constraint(constraint)
    return grammars.compile("\n".join(rules), " or ".join(field_names), constraint, allows_free_text)


def compile_constraint(constraint: Constraint) -> Constraint:
    """Return a JSON Schema constraint as a Lark constraint, and any other kind unchanged.

    Raise BadRequestError if the grammar cannot enforce a keyword, since streamed content cannot be regenerated.
    """
    if constraint.kind != "json":
        return constraint
    compiler = SchemaCompiler()
    optional_keywords = () if constraint.strict else ("format",)  # an annotation, which no validator asserts by default
    try:
        expression = compiler.compile_schema(constraint.value, strict=True, optional_keywords=optional_keywords)
    except ValueError as error:
        raise BadRequestError(f"{constraint.field}: {error}") from None
    return constraint._replace(kind="lark", value="\n".join([f"start: {expression}", *compiler.rules]))


def _build_reasoning_expression(reply_format: ReplyFormat, in_reasoning: bool, allows_free_text: bool) -> str:
    """Return a Lark expression for an optional reasoning block or, with `in_reasoning`, for the rest of one."""
    start_token_id, end_token_id = reply_format.reasoning_token_ids
    remainder = f"TEXT? <[{end_token_id}]>"
    if not allows_free_text:
        remainder += r" /\n{1,2}/?"
    return remainder if in_reasoning else f"(<[{start_token_id}]> {remainder})?"


def _build_call_rules(
    tools: list[FunctionDefinition], reply_format: ReplyFormat, allows_parallel: bool, has_constraint: bool
) -> list[str]:
    """Return the Lark rule `calls`, which matches a reply's tool calls, and the rules that it refers to."""
    call_format = reply_format.call_format

    def build_text_expression(text: str) -> str:
        """Return a Lark expression for `text`, in which a placeholder character matches its control token."""
        lexemes = MARKER_PATTERN.split(text)
        if has_constraint:
            # The lexer takes the longest match and never backtracks, so it must split a call as it splits JSON content.
            lexemes = [lexeme for part in lexemes for lexeme in _JSON_LEXEME.findall(part)]
        token_ids = reply_format.token_ids_by_marker
        return " ".join(
            f"<[{token_ids[lexeme]}]>" if lexeme in token_ids else to_lark_literal(lexeme)
            for lexeme in lexemes
            if lexeme
        )

    def build_call_expression(prefix: str) -> str:
        """Return a Lark expression that matches `prefix`, then the name and the arguments of any tool."""
        return " | ".join(
            f"{build_text_expression(prefix + tool.name + call_format.arguments_prefix)} arguments_{index}"
            for index, tool in enumerate(tools)
        )

    prefixes = [call_format.prefix]
    if reply_format.reasoning_token_ids and not has_constraint and not MARKER_PATTERN.match(call_format.prefix):
        # Newlines after reasoning must be part of the call's first lexeme, or the lexer would match them as PROSE.
        prefixes.append("\n\n" + call_format.prefix)
    first_call = " | ".join(map(build_call_expression, prefixes))
    further_calls = ""
    if allows_parallel and call_format.separator:
        further_calls = f"({build_call_expression(call_format.separator)})*"
    suffix = build_text_expression(call_format.suffix)
    return [f"calls: ({first_call}) {further_calls} {suffix}", *_build_argument_rules(tools)]


def _build_argument_rules(tools: list[FunctionDefinition]) -> list[str]:
    """Return the Lark rule `arguments_{index}` for each tool, and the rules that those refer to."""
    compiler = SchemaCompiler()
    rules = []
    for index, tool in enumerate(tools):
        schema = tool.arguments_schema
        if schema["type"] != "object":
            raise BadRequestError(f"tools: the parameters of {tool.name} must be of type object")
        try:
            rules.append(f"arguments_{index}: {compiler.compile_schema(schema, strict=bool(tool.strict))}")
        except ValueError as error:
            raise BadRequestError(f"tools: {tool.name}: {error}") from None
    return rules + compiler.rules
