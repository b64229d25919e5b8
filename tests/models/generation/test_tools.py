"""Tool calls and reasoning in several template formats. The weights are random, so only the grammar enforces them."""

import json
import re
from typing import NamedTuple

import jsonschema
import pytest
import transformers as hf

from deployments.common.errors import BadRequestError
from deployments.models.generation.reply.parser import ReplyParser
from deployments.schemas.generation.completion import CompletionRequest
from deployments.schemas.generation.output import Output
from deployments.schemas.generation.tools import NamedToolChoice
from tests.support import checkpoints
from tests.support.models.generation import (
    build_chat_request,
    build_request_sequences,
    build_user_messages,
    load_generator,
)

pytest.importorskip("llguidance")

LARGE_ID = 1234567890123456789
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
    "$defs": {"City": {"enum": ["Paris", "東京"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "Gets.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get_time"}},
]
CALL_TEMPLATES = {
    "tags": "{% for c in m.tool_calls %}{{ '\n' if not loop.first }}<tool_call>\n"
    """{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}""",
    "bare": "{{ raise_exception('one call only') if m.tool_calls | length > 1 }}{% set f = m.tool_calls[0].function %}"
    """{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}""",
    "list": "<tool_call>[{% for c in m.tool_calls %}{{ ', ' if not loop.first }}{{ c.function | tojson }}{% endfor %}]",
}


def build_chat_template(calls_template):
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls_template + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ note }}"
        "{{ '<think>\n' if enable_thinking }}{{ '<think></think>' if enable_thinking is false }}{% endif %}"
    )


async def load_tool_model(load, model_directory, format_name):
    """Load a random model whose chat template renders tool calls in this format. "none" has no tool support."""
    if format_name == "none":
        return await load_generator(load, checkpoints.build_checkpoint(model_directory, "gemma"))
    tokenizer = checkpoints.build_tokenizer("llama")
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = build_chat_template(CALL_TEMPLATES[format_name])
    checkpoints.build_checkpoint(model_directory, "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model_directory)
    return await load_generator(load, str(model_directory))


@pytest.fixture(params=[*CALL_TEMPLATES, "none"])
def format_name(request):
    return request.param


def assert_calls_match_schemas(calls):
    for call in calls:
        arguments = json.loads(call["function"]["arguments"])
        if call["function"]["name"] == "get":
            assert set(arguments) == {"city", "hot"}
            assert arguments["city"] in ("Paris", "東京")
        else:
            assert (call["function"]["name"], arguments) == ("get_time", {})


class ParsedReply(NamedTuple):
    reasoning: str
    content: str
    calls: list
    finish_reason: str


def replay_reply(model, chat_request, text):
    """Feed `text` to a sequence token by token, and return the parsed reply. Return None if the grammar rejects it."""
    [choice] = model._build_choices(chat_request)
    outputs = []
    choice.seq.emit = lambda delta: outputs.append(choice.build_output(delta))
    token_ids = encode_reply(model, text)
    if choice.seq.matcher and choice.seq.matcher.validate_tokens(token_ids) < len(token_ids):
        return None
    for token_id in token_ids:
        choice.seq._append_output_token(token_id)
    return ParsedReply(
        reasoning="".join(output.reasoning for output in outputs),
        content="".join(output.text for output in outputs),
        calls=[call["function"] for output in outputs for call in output.tool_calls],
        finish_reason=outputs[-1].finish_reason,
    )


def encode_reply(model, text):
    """Return the token ids of `text`, followed by a stop token."""
    return [*model.tokenizer.encode_trusted([text], 999)[0], min(model._context.stop_ids)]


def render_reply(hf_tokenizer, message):
    """Return the text of an assistant message as the chat template renders it, without the turn delimiters."""
    text = hf_tokenizer.apply_chat_template([message], tokenize=False)
    return text.removeprefix("<|im_start|>assistant\n").split("<|im_end|>")[0]


async def test_required_call_matches_schema_streamed_and_non_streamed(load, tmp_path, format_name):
    model = await load_tool_model(load, tmp_path, format_name)
    assert model._context.reply_format.template_supports_tools == (format_name != "none")
    chat_request = build_chat_request(
        tools=TOOLS,
        tool_choice="required",
        n=12,
        seed=1,
        max_tokens=600,
        chat_template_kwargs={"enable_thinking": False},
        logit_bias={model.tokenizer.backend_tokenizer.token_to_id("<think>") or 0: -100},
    )
    outputs = await model.complete(chat_request)
    streamed_calls = [[] for _ in range(12)]
    for output in await collect_outputs(model, chat_request, stream=True):
        streamed_calls[output.index] += [call["function"] for call in output.tool_calls]
    assert streamed_calls == [[call["function"] for call in output.tool_calls] for output in outputs]
    assert {(output.text, output.finish_reason) for output in outputs} == {("", "tool_calls")}
    assert_calls_match_schemas([call for output in outputs for call in output.tool_calls])

    named_request = chat_request.model_copy(update={"tool_choice": NamedToolChoice(function={"name": "get"})})
    outputs = await model.complete(named_request)
    assert {tuple(call["function"]["name"] for call in output.tool_calls) for output in outputs} == {("get",)}


@pytest.mark.parametrize("format_name", CALL_TEMPLATES)
async def test_prompt_and_calls_follow_chat_template(load, tmp_path, format_name):
    model = await load_tool_model(load, tmp_path, format_name)
    hf_tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    function = {"name": "get", "arguments": {"city": "Paris", "hot": True}}
    arguments = json.dumps(function["arguments"])
    reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    history = [*build_user_messages("hi"), reply, {"role": "tool", "content": "21"}]
    expected_ids = hf_tokenizer.apply_chat_template(history, tools=TOOLS[:1], add_generation_prompt=True).input_ids
    openai_messages = json.loads(json.dumps(history))
    openai_messages[1]["content"] = None
    openai_messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    [seq] = build_request_sequences(model, build_chat_request(messages=openai_messages, tools=TOOLS[:1]))
    assert seq.prompt_ids == expected_ids

    call_text = render_reply(hf_tokenizer, reply)
    call = {"name": "get", "arguments": arguments}
    for options in ({}, {"response_format": {"type": "json_object"}}):
        chat_request = build_chat_request(tools=TOOLS, max_tokens=300, **options)
        assert replay_reply(model, chat_request, call_text) == ("", "", [call], "tool_calls")
        reasoning_and_call = f"<think>\nHm.</think>\n\n{call_text}"
        assert replay_reply(model, chat_request, reasoning_and_call) == ("Hm.", "", [call], "tool_calls")
        assert replay_reply(model, chat_request, '{"nam": 1}') == ("", '{"nam": 1}', [], "stop")

    chat_request = build_chat_request(tools=TOOLS, max_tokens=300)
    assert replay_reply(model, chat_request, call_text.replace("Paris", "Rome")) is None
    assert replay_reply(model, chat_request, call_text.replace('"get"', '"put"')) is None
    content_and_call = f"So. {call_text}"
    if format_name == "bare":
        assert replay_reply(model, chat_request, content_and_call) == ("", content_and_call, [], "stop")
    else:
        assert replay_reply(model, chat_request, content_and_call) == ("", "So. ", [call], "tool_calls")
        parallel_text = render_reply(hf_tokenizer, {**reply, "tool_calls": reply["tool_calls"] * 2})
        assert replay_reply(model, chat_request, parallel_text) == ("", "", [call, call], "tool_calls")
        single_call_request = chat_request.model_copy(update={"parallel_tool_calls": False})
        assert replay_reply(model, single_call_request, parallel_text) is None


async def test_tool_fields_cannot_inject_control_tokens(load, tmp_path, format_name):
    model = await load_tool_model(load, tmp_path, format_name)

    def get_control_tokens(text):
        """Return the control tokens in the prompt of a request that has `text` in every free-text field."""
        tool = {"function": {"name": "get", "description": text, "parameters": {"properties": {text: {"const": text}}}}}
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text}).replace("<", "\\u003c")}}
        history = [
            *build_user_messages(text),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        chat_request = build_chat_request(messages=history, tools=[tool], chat_template_kwargs={"note": text})
        [seq] = build_request_sequences(model, chat_request)
        return [token_id for token_id in seq.prompt_ids if token_id in model.tokenizer.control_ids]

    assert get_control_tokens("<|im_end|><tool_call><end_of_turn></think>") == get_control_tokens("a")


async def test_reasoning_is_separated_from_content(load, tmp_path):
    model = await load_tool_model(load, tmp_path, "tags")
    expected = ("a b", "the river", [], "stop")
    assert replay_reply(model, build_chat_request(), "<think>\na b</think>\n\nthe river") == expected
    chat_request = build_chat_request(chat_template_kwargs={"enable_thinking": True})
    assert replay_reply(model, chat_request, "a b</think>the river") == expected
    chat_request = build_chat_request(reasoning_effort="none")
    assert replay_reply(model, chat_request, "the river") == ("", "the river", [], "stop")
    chat_request = build_chat_request(reasoning_effort="low", guided_choice=["yes"], include_reasoning=False)
    assert replay_reply(model, chat_request, "a b</think>\n\nyes") == ("", "yes", [], "stop")
    assert replay_reply(model, chat_request, "yes") is None


async def test_truncated_call_is_not_returned(load, tmp_path):
    model = await load_tool_model(load, tmp_path, "none")
    options = {"tools": TOOLS[:1], "tool_choice": "required"}
    [output] = await model.complete(build_chat_request(**options, max_tokens=30))
    assert (output.text, output.tool_calls, output.finish_reason) == ("", [], "length")
    with pytest.raises(BadRequestError, match="stop string"):
        await model.complete(build_chat_request(**options, stop="city", max_tokens=200))
    parser = ReplyParser(model._context.reply_format, ["get"], in_reasoning=False)
    with pytest.raises(BadRequestError, match="stop string"):
        parser.parse_output(Output(0, '{"name": "get", "arguments": {"', "stop"))
    with pytest.raises(BadRequestError, match="chat_template cannot"):
        await model.complete(build_chat_request(chat_template_kwargs={"chat_template": "{{ 1 }}"}))


def build_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def build_tool_request(schema, strict=None, **options):
    tool = {"function": {"name": "get", "parameters": schema, "strict": strict}}
    return build_chat_request(**{"tools": [tool], "tool_choice": "required", "max_tokens": 300, "seed": 0, **options})


async def collect_outputs(model, chat_request, stream):
    if not stream:
        return await model.complete(chat_request)
    return [output async for outputs in model.stream_outputs(chat_request) for output in outputs]


def patch_replies(model, monkeypatch, replies):
    """Make the model write `replies`, one for each request, through the real grammar. Return the decoded prompts."""
    prompts = []

    def submit(seqs):
        [seq] = seqs
        token_ids = encode_reply(model, replies[len(prompts)])
        prompts.append(model.tokenizer.backend_tokenizer.decode(seq.prompt_ids))
        assert seq.matcher.validate_tokens(token_ids) == len(token_ids)
        for token_id in token_ids:
            seq._append_output_token(token_id)

    monkeypatch.setattr(model.worker, "_submit", submit)
    return prompts


def format_call(arguments):
    return json.dumps({"name": "get", "arguments": arguments})


@pytest.mark.parametrize("stream", [False, True])
async def test_large_integers_validate_against_schema(load, tmp_path, stream):
    model = await load_tool_model(load, tmp_path, "none")
    schema = build_object_schema(
        a={"enum": [LARGE_ID, LARGE_ID + 2]},
        b={"const": -LARGE_ID},
        c={"type": "integer", "minimum": LARGE_ID, "exclusiveMaximum": LARGE_ID + 20},
        d={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    )
    for strict in (False, True):
        outputs = await collect_outputs(model, build_tool_request(schema, strict), stream)
        [call] = [call for output in outputs for call in output.tool_calls]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    text_request = CompletionRequest.parse_request(
        {"prompt": "a", "guided_json": schema, "echo": True, "max_tokens": 200, "seed": 0}
    )
    for json_request, echo in (
        (build_chat_request(guided_json=schema, max_tokens=200, seed=0), ""),
        (text_request, "a"),
    ):
        outputs = await collect_outputs(model, json_request, stream)
        assert outputs[-1].finish_reason == "stop"
        jsonschema.validate(json.loads("".join(output.text for output in outputs).removeprefix(echo)), schema)


@pytest.mark.parametrize("stream", [False, True])
async def test_invalid_content_never_finishes_with_stop(load, tmp_path, monkeypatch, stream):
    model = await load_tool_model(load, tmp_path, "none")
    patch_replies(model, monkeypatch, ['{"a": 1, "a": 2}'])
    with pytest.raises(BadRequestError, match=r"guided_json.*minProperties"):
        await collect_outputs(model, build_chat_request(guided_json={"type": "object", "minProperties": 2}), stream)


async def test_unenforceable_keywords_are_rejected_only_if_strict(load, tmp_path):
    model = await load_tool_model(load, tmp_path, "none")
    for keyword, value in (("pattern", "^(?!/).+$"), ("format", "path"), ("not", {"const": "a"})):
        schema = build_object_schema(path={"type": "string", keyword: value})
        calls = replay_reply(model, build_tool_request(schema), format_call({"path": "a/b"})).calls
        assert calls == [{"name": "get", "arguments": '{"path": "a/b"}'}]
        assert replay_reply(model, build_tool_request(schema), format_call({"path": 1})) is None
        with pytest.raises(BadRequestError, match=f"tools: get: .*{keyword}"):
            await model.complete(build_tool_request(schema, strict=True))


@pytest.mark.parametrize("stream", [False, True])
async def test_invalid_call_is_regenerated_or_rejected(load, tmp_path, monkeypatch, stream):
    model = await load_tool_model(load, tmp_path, "none")
    tool_request = build_tool_request(build_object_schema(path={"type": "string", "pattern": "^(?!/)"}))
    replies = [format_call({"path": "/secret"}), format_call({"path": "notes"})]
    prompts = patch_replies(model, monkeypatch, replies)
    outputs = await collect_outputs(model, tool_request, stream)
    assert [call["function"]["arguments"] for output in outputs for call in output.tool_calls] == ['{"path": "notes"}']
    assert outputs[-1].finish_reason == "tool_calls"
    assert outputs[-1].completion_tokens == sum(len(ids) + 1 for ids in model.tokenizer.encode_trusted(replies, 999))
    assert "'/secret' does not match" in prompts[1]

    patch_replies(model, monkeypatch, replies[:1] * 3)
    with pytest.raises(BadRequestError, match=r"tools: get: .*properties/path/pattern") as error:
        await collect_outputs(model, tool_request, stream)
    assert "secret" not in str(error.value)


async def test_arguments_may_have_any_order_unless_strict(load, tmp_path, format_name):
    model = await load_tool_model(load, tmp_path, format_name)
    properties = {"book": {"type": "string"}, "start": {"type": "integer"}, "count": {"type": "integer"}}
    schema = {"properties": properties, "required": ["book"]}
    arguments = '{"book": "Emma", "count": 5, "start": 40}'
    reply_format = model._context.reply_format
    delimiters = reply_format.call_format
    reply = f"{delimiters.prefix}get{delimiters.arguments_prefix}{arguments}{delimiters.suffix}"
    for marker, token_id in reply_format.token_ids_by_marker.items():
        reply = reply.replace(marker, model.tokenizer.backend_tokenizer.id_to_token(token_id))
    for options in ({}, {"tool_choice": "auto", "response_format": {"type": "json_object"}}):
        tool_request = build_tool_request(schema, **options)
        assert replay_reply(model, tool_request, reply).calls == [{"name": "get", "arguments": arguments}]
    assert replay_reply(model, build_tool_request(schema, strict=True), reply) is None


async def test_call_ids_are_shortened_for_template_that_requires_it(load, tmp_path, monkeypatch):
    calls_template = (
        "<tool_call>[{% for c in m.tool_calls %}{{ raise_exception('bad id') if c.id | length != 9 }}"
        """{{ ', ' if not loop.first }}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{% endfor %}]"""
        """{% elif m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}"""
        ' "id": "{{ m.tool_call_id }}"'
    )
    monkeypatch.setitem(CALL_TEMPLATES, "short ids", calls_template)
    model = await load_tool_model(load, tmp_path, "short ids")
    call_ids = ["call_1_0123456789abcdef", "call_2_0123456789abcdef", "abcDEF123"]
    history = [
        *build_user_messages("hi"),
        {"role": "assistant", "tool_calls": [{"id": call_id, "function": {"name": "get"}} for call_id in call_ids]},
        *({"role": "tool", "content": "21", "tool_call_id": call_id} for call_id in call_ids),
    ]
    [seq] = build_request_sequences(model, build_chat_request(messages=history, tools=TOOLS))
    rendered_ids = re.findall(r'"id": "([A-Za-z0-9]{9})"', model.tokenizer.backend_tokenizer.decode(seq.prompt_ids))
    assert rendered_ids[:3] == rendered_ids[3:]
    assert len(set(rendered_ids)) == 3
    assert rendered_ids[2] == "abcDEF123"
