"""Log probabilities and text completions, with transformers as the oracle."""

import asyncio
import re

import numpy as np
import pytest
import torch

from deployments.schemas.generation.completion import CompletionRequest
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_text
from tests.support.models.generation import (
    build_background_sequences,
    build_chat_request,
    build_request_sequences,
    build_user_messages,
    generate_ids,
    load_generator,
)

pytest.importorskip("llguidance")


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
async def test_logprobs_match_transformers_unbatched_and_batched(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    model = await load_generator(load, path, batch_tokens=64)
    network, tokenizer = oracles.load_language_model(path)
    request = CompletionRequest(
        prompt=make_text(200), echo=True, logprobs=3, max_tokens=9, seed=2, temperature=1.5, ignore_eos=True
    )
    [seq] = build_request_sequences(model, request)
    await generate_ids(model, seq)
    ids = seq.prompt_ids + seq.output_ids
    assert seq.prompt_ids == tokenizer(make_text(200)).input_ids
    with torch.no_grad():
        expected = network(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    [unbatched] = await model.complete(request)
    [batched], _ = await asyncio.gather(
        model.complete(request), generate_ids(model, *build_background_sequences(model))
    )
    assert unbatched.text.startswith(make_text(200))
    for first_entry, *entries in (unbatched.logprobs, batched.logprobs):
        assert first_entry["logprob"] is None
        logprobs = [entry["logprob"] for entry in entries]
        np.testing.assert_allclose(logprobs, expected[range(len(entries)), ids[1:]], atol=1e-4)
        top_logprobs = [[candidate["logprob"] for candidate in entry["top_logprobs"]] for entry in entries]
        np.testing.assert_allclose(top_logprobs, expected.topk(3).values, atol=1e-4)


async def test_token_bytes_concatenate_to_text(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    [output] = await model.complete(build_chat_request(guided_choice=["東京 🙂"], logprobs=True))
    assert b"".join(bytes(token["bytes"]) for token in output.logprobs).decode() == output.text == "東京 🙂"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-c]"}, "[0-9]{3}/[a-c]"),
        ({"guided_regex": r"[\d.]{2}\\d"}, r"[0-9.]{2}\\d"),
        ({"guided_json": {"type": "string", "pattern": r"^\d{3}$"}}, '"[0-9]{3}"'),
        ({"structured_outputs": {"choice": ['a"b', "a\\"]}}, r'a"b|a\\'),
        ({"structured_outputs": {"grammar": 'root ::= "x" ("y" | "z")'}}, "x[yz]"),
        ({"guided_grammar": 'start: "x" ("y" | "z")'}, "x[yz]"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
    ],
)
async def test_vllm_structured_output_fields(load, tmp_path, options, pattern):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    for request in (build_chat_request(n=8, seed=0, **options), CompletionRequest(prompt="a", n=8, seed=0, **options)):
        assert [output.text for output in await model.complete(request) if not re.fullmatch(pattern, output.text)] == []


async def test_continue_final_message_matches_transformers(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    model = await load_generator(load, path)
    _, tokenizer = oracles.load_language_model(path)
    messages = [*build_user_messages("hi"), {"role": "assistant", "content": "the river"}]
    [seq] = build_request_sequences(model, build_chat_request(messages=messages, continue_final_message=True))
    assert seq.prompt_ids == tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids


async def test_stop_conditions_can_be_overridden(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))

    async def count_completion_tokens(**options):
        [output] = await model.complete(build_chat_request(**options))
        return output.completion_tokens

    eos_bias = {model.tokenizer.hf_tokenizer.eos_token_id: 100}
    assert await count_completion_tokens(logit_bias=eos_bias) == 1
    assert await count_completion_tokens(logit_bias=eos_bias, min_tokens=5) == 6
    assert await count_completion_tokens(logit_bias=eos_bias, ignore_eos=True) == 24
    assert await count_completion_tokens(logit_bias={50: 100}, stop_token_ids=[50]) == 1
