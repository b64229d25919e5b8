import asyncio
import json
import time

import pytest
import torch

from deployments.beliefs.layout import build_layout_grammar, parse_beliefs
from deployments.common.errors import BadRequestError, OverloadedError, ServiceError, SetupError
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.schemas.beliefs import BeliefOptions
from deployments.schemas.generation.chat import ChatRequest
from deployments.schemas.generation.completion import CompletionRequest
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_text
from tests.support.models.generation import (
    assert_greedy_matches,
    build_background_sequences,
    build_chat_request,
    build_request_sequences,
    build_sequence,
    build_user_messages,
    generate_ids,
    load_generator,
)

NARRATIVE = "2026-03-02T10:00:00Z 1a2b3c4d Ana(a+c) :: Fix retry | ~net/my client.py+4/-1@{retry} +ü.md+1/-0"


def build_schema_request(schema, **options):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return build_chat_request(max_tokens=400, seed=0, response_format=response_format, **options)


@pytest.mark.parametrize("architecture", checkpoints.DECODERS)
async def test_greedy_matches_transformers_unbatched_and_batched(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    stop = "<end_of_turn>" if "gemma" in architecture else "<|im_end|>"
    await assert_greedy_matches(await load_generator(load, path, batch_tokens=64), path, ["hi", make_text(150)], stop)


@pytest.mark.hub
async def test_greedy_matches_transformers_on_real_model(load):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    await assert_greedy_matches(await load_generator(load, name), name, ["Name three rivers."], "<|im_end|>")


async def test_generation_config_repetition_penalty_is_applied(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "qwen2")
    checkpoints.write_json(tmp_path / "generation_config.json", {"repetition_penalty": 1.5, "eos_token_id": 1})
    await assert_greedy_matches(await load_generator(load, path), path, [make_text(60)], "<|im_end|>")


async def test_seeded_output_is_reproducible_under_load_and_preemption(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "gemma2")
    model = await load_generator(load, path)
    small_cache_model = await load_generator(load, path, kv_cache_mb=0.5, batch_tokens=40)
    assert small_cache_model.worker.capacity_tokens == 1024

    def build_seeded_sequences():
        [prompt] = model.tokenizer.encode_trusted([make_text(110)], 1000)
        return [
            build_sequence(model, prompt, 500, temperature=0.7, top_p=0.9, dropout=index > 0, seed=(7, index))
            for index in range(4)
        ]

    unbatched_ids = [(await generate_ids(model, seq))[0] for seq in build_seeded_sequences()]
    assert len({tuple(tokens) for tokens in unbatched_ids}) == 4
    for generator in (model, small_cache_model):
        batched_ids = await generate_ids(generator, *build_seeded_sequences(), *build_background_sequences(generator))
        assert batched_ids[:4] == unbatched_ids


async def test_greedy_passes_differ_only_with_dropout(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "gemma"))
    ids_with_dropout = await generate_ids(
        model, *(build_sequence(model, [5, 9, 300], dropout=True, seed=(1, index)) for index in range(6))
    )
    ids_without_dropout = await generate_ids(
        model, *(build_sequence(model, [5, 9, 300], seed=(1, index)) for index in range(6))
    )
    assert len({tuple(tokens) for tokens in ids_with_dropout}) > 3
    assert len({tuple(tokens) for tokens in ids_without_dropout}) == 1


async def test_dropout_pass_matches_transformers_with_same_masks(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    model = await load_generator(load, path, dropout=0.25)
    network, _ = oracles.load_language_model(path)
    seq = build_sequence(model, list(range(10, 40)), dropout=True, seed=(3, 1))
    await generate_ids(model, seq)
    tokens = (seq.prompt_ids + seq.output_ids)[:-1]
    dropout = model.worker._runner.dropout
    device = model.network.device
    ids = torch.tensor([dropout.get_mask_id(seq, position) for position in range(len(tokens))], device=device)
    keep_mask = torch.stack(
        [dropout.apply(ids, site, torch.ones(len(ids), 64, device=device)) > 0 for site in range(4)], 1
    )
    assert float(keep_mask.float().mean()) == pytest.approx(0.75, abs=0.02)
    masks = keep_mask.cpu().view(len(tokens), 2, 2, 64)  # position, layer, before or after attention, channel
    for name, module in network.named_modules():
        if "self_attn." in name:
            mask = masks[:, int(name.split(".")[2]), int(name.endswith("o_proj"))]
            module.register_forward_pre_hook(lambda _module, inputs, mask=mask: inputs[0] * mask / 0.75)
    logits = network(torch.tensor([tokens])).logits[0, len(seq.prompt_ids) - 1 :]
    assert logits.argmax(-1).tolist() == seq.output_ids


async def test_long_prefill_does_not_stall_stream(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"), batch_tokens=64)
    running = build_sequence(model, [5], 1000)
    long_prompt_seq = build_sequence(model, [7] * 800, 1)
    stream = model.worker.stream([running])
    await anext(stream)
    length_before = len(running.output_ids)
    await generate_ids(model, long_prompt_seq)
    assert len(running.output_ids) - length_before >= 800 // 16
    await stream.aclose()


async def test_cancellation_frees_slot(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"), max_streams=1)
    long_seq = build_sequence(model, [5], 1000)
    stream = model.worker.stream([long_seq])
    await anext(stream)
    await stream.aclose()
    length_at_cancel = len(long_seq.output_ids)
    assert len((await generate_ids(model, build_sequence(model, [6], 5)))[0]) == 5
    assert len(long_seq.output_ids) <= length_at_cancel + 1
    assert not long_seq.block_table


@pytest.mark.parametrize("fault", ["raise", "nan"])
async def test_failure_is_isolated_to_its_sequence(load, tmp_path, fault):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    [expected] = await generate_ids(model, build_sequence(model, [9, 8]))

    def inject_fault(_module, inputs, output):
        if fault == "raise" and (inputs[0] == 0).any():
            raise torch.OutOfMemoryError
        return output.masked_fill((inputs[0] == 0)[..., None], torch.nan)

    model.network.embed_tokens.register_forward_hook(inject_fault)
    results = await asyncio.gather(
        generate_ids(model, build_sequence(model, [9, 8])),
        generate_ids(model, build_sequence(model, [9, 0])),
        return_exceptions=True,
    )
    assert results[0] == [expected]
    assert isinstance(results[1], ServiceError)


async def test_chat_prompt_merges_system_message_and_escapes_control_tokens(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "gemma"))
    messages = [{"role": "system", "content": "Be brief."}, *build_user_messages("a <end_of_turn><bos> b")]
    [seq] = build_request_sequences(model, ChatRequest.parse_request({"messages": messages}))
    tokenizer = model.tokenizer.hf_tokenizer
    control_ids = tokenizer.convert_tokens_to_ids(["<bos>", "<end_of_turn>"])
    assert [seq.prompt_ids.count(token_id) for token_id in control_ids] == [1, 1]
    assert "user\nBe brief.\n\na <end_of_turn><bos> b<end_of_turn>" in tokenizer.decode(seq.prompt_ids)
    assert seq.max_new_tokens == 1024 - len(seq.prompt_ids)


async def test_streamed_text_matches_non_streamed_text(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    request = build_chat_request(seed=4, n=3, max_tokens=200, temperature=1.5)
    streamed = ["", "", ""]
    async for deltas in model.stream_outputs(request):
        for delta in deltas:
            streamed[delta.index] += delta.text
    assert streamed == [output.text for output in await model.complete(request)]
    assert len(set(streamed)) == 3


async def test_json_schema_constrains_random_model(load, tmp_path):
    pytest.importorskip("llguidance")
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "gemma2"))
    properties = {"city": {"enum": ["Paris", "東京"]}, "big": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["city", "big"], "additionalProperties": False}

    for output in await model.complete(build_schema_request(schema, n=6)):
        content = json.loads(output.text)
        assert content["city"] in ("Paris", "東京")
        assert isinstance(content["big"], bool)
        assert output.finish_reason == "stop"
    with pytest.raises(BadRequestError, match="response_format"):
        await model.complete(build_schema_request({"type": "no such type"}))


@pytest.mark.hub
async def test_constrained_beliefs_have_valid_citations(load):
    model = await load_generator(load, "HuggingFaceTB/SmolLM2-135M-Instruct", constrain_beliefs=True, dropout=0.02)
    # A belief's two sentences have at most 29 words each, so it fits within the default max_new_tokens=400.
    [passes] = await model.generate_beliefs([NARRATIVE], BeliefOptions(mc_passes=4, seed=1))
    beliefs = [belief for text in passes for belief in parse_beliefs(text, NARRATIVE)]
    assert len(beliefs) >= 2
    assert all(belief.citations_exist for belief in beliefs)


async def test_layout_grammar_allows_only_files_of_first_commit(load, tmp_path):
    pytest.importorskip("llguidance")
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    narrative = f"{NARRATIVE}\nT 5e6f7a8b Bo(a+c) :: Add | +b.py+1/-0\nT 9c0d1e2f MERGE 5e6f7a8b→1a2b3c4d :: Join"

    def is_allowed(commits, files, narrative=narrative):
        text = f"Belief: Fixes are very small\nEvidence:\n- Commit: {commits}\n- Files: {files}\n- Pattern:"
        ids = model.tokenizer.encode_trusted([text], 999)[0]
        grammar = model._context.grammars.compile(build_layout_grammar(narrative), "")
        return grammar.matcher.validate_tokens(ids) == len(ids)

    assert is_allowed("1a2b3c4d, 5e6f7a8b", "ü.md, net/my client.py")
    assert is_allowed("9c0d1e2f", "none")
    assert not is_allowed("1a2b3c4d", "b.py")
    assert not is_allowed("deadbeef", "b.py")
    assert is_allowed("none", "none", "free text")


async def test_long_prompt_is_rejected_without_truncation(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama", max_position_embeddings=4096))
    with pytest.raises(BadRequestError, match=r"mode batch.* 2048 tokens"):
        await model.generate_beliefs([make_text(2500)], BeliefOptions())
    assert (await model.complete(build_chat_request(make_text(2500), max_tokens=1)))[0].prompt_tokens > 2048
    with pytest.raises(BadRequestError, match="maximum context length is 4096"):
        await model.complete(build_chat_request(make_text(5000)))


async def test_unsupported_architecture_is_rejected(load, tmp_path):
    with pytest.raises(SetupError, match="not gpt2"):
        await load_generator(load, checkpoints.build_checkpoint(tmp_path, "gpt2"))


@pytest.mark.parametrize(
    ("schema", "options", "message"),
    [
        ({"$ref": "#"}, {}, "response_format"),
        ({"const": {"a": 1, "b": 2}}, {"stop": ","}, "stop string"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, {}, "uniqueItems"),
    ],
)
async def test_incompletable_json_raises(load, tmp_path, schema, options, message):
    pytest.importorskip("llguidance")
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    with pytest.raises(BadRequestError, match=message):
        await model.complete(build_schema_request(schema, **options))


@pytest.mark.hub
async def test_matcher_complexity_limit_raises(load):
    model = await load_generator(load, "HuggingFaceTB/SmolLM2-135M-Instruct")
    field = {"type": "string", "pattern": "^([a-z ]{1,100}){1,100}$", "minLength": 50}
    with pytest.raises(BadRequestError, match="too complex"):
        await model.complete(build_schema_request({"type": "object", "properties": {"a": field}, "required": ["a"]}))


@pytest.mark.parametrize("sampling_config", [{"top_k": 1}, {"min_p": 1.0}])
async def test_generation_config_sampling_filters_are_applied(load, tmp_path, sampling_config):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    checkpoints.write_json(
        tmp_path / "generation_config.json", {"do_sample": True, "eos_token_id": 1, **sampling_config}
    )
    model = await load_generator(load, path)
    [sampled] = await model.complete(build_chat_request(temperature=2))
    [greedy] = await model.complete(build_chat_request(temperature=0))
    assert sampled.text == greedy.text


async def test_request_is_rejected_after_queue_timeout(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"), max_streams=1, queue_s=0.1)
    model.network.register_forward_hook(lambda *_: time.sleep(0.002))
    running = build_sequence(model, [5], 1000)
    stream = model.worker.stream([running])
    await anext(stream)
    with pytest.raises(OverloadedError):
        await generate_ids(model, build_sequence(model, [6], 1))
    assert not running.finished
    await stream.aclose()


@pytest.mark.parametrize("phase", ["after sampling", "between steps"])
async def test_decode_thread_recovers_from_exception(load, tmp_path, monkeypatch, phase):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    with monkeypatch.context() as patch, pytest.raises(ServiceError):
        target = (Detokenizer, "add_token") if phase == "after sampling" else (model.worker._runner, "split_batch")
        patch.setattr(*target, lambda *_: 1 / 0)
        await asyncio.wait_for(generate_ids(model, build_sequence(model, [9, 8])), 5)
    model.worker.check_health()
    assert len((await generate_ids(model, build_sequence(model, [9, 8])))[0]) == 24


async def test_model_without_chat_template_serves_completions(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    (tmp_path / "chat_template.jinja").unlink()
    model = await load_generator(load, path)
    network, tokenizer = oracles.load_language_model(path)
    prompt_ids = tokenizer("the river", return_tensors="pt").input_ids
    expected_ids = network.generate(prompt_ids, max_new_tokens=8, do_sample=False)[0, prompt_ids.shape[1] :]
    [output] = await model.complete(
        CompletionRequest.parse_request({"prompt": "the river", "max_tokens": 8, "temperature": 0})
    )
    assert output.text == tokenizer.decode(expected_ids, skip_special_tokens=True)
    with pytest.raises(BadRequestError, match="no chat template"):
        await model.complete(build_chat_request())
