"""Prefix caching and speculative decoding. Neither may change the output or leak a KV cache block."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import replace
from unittest import mock

import pytest
import torch

from deployments.common.errors import ServiceError
from deployments.engine.decode.speculation import SpeculationBudget
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_text
from tests.support.models.generation import (
    build_background_sequences,
    build_chat_request,
    build_request_sequences,
    build_sequence,
    build_user_messages,
    generate_ids,
    load_generator,
)


@pytest.fixture(params=["sparse_kernel", "gather_kernel"])
def device(device, request):
    """A GPU always uses the gather kernel."""
    return replace(device, padded_attention=device.padded_attention or request.param == "gather_kernel")


def record_step_sizes(model):
    """Return a list that receives the token count of each later forward pass."""
    step_sizes = []
    model.network.register_forward_pre_hook(lambda _, inputs: step_sizes.append(len(inputs[0])))
    return step_sizes


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
async def test_multi_turn_chat_equals_generate(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    model = await load_generator(load, path)
    oracle = oracles.load_language_model(path)
    stop_token = "<end_of_turn>" if "gemma" in architecture else "<|im_end|>"
    messages = build_user_messages(make_text(120))
    cached_counts = []
    for turn in range(3):
        expected, prompt_length = oracles.generate_greedy(*oracle, messages, 24, [stop_token])
        request = build_chat_request(messages=messages, temperature=0)
        [first_seq] = build_request_sequences(model, request)
        [repeated_seq] = build_request_sequences(model, request)
        assert (await generate_ids(model, *build_background_sequences(model), first_seq))[-1] == expected
        assert await generate_ids(model, repeated_seq) == [expected]
        assert repeated_seq.num_cached_tokens == (prompt_length - 1) // 16 * 16
        cached_counts.append(first_seq.num_cached_tokens)
        messages = [
            *messages,
            {"role": "assistant", "content": make_text(9, turn)},
            *build_user_messages(make_text(20, turn)),
        ]
    assert cached_counts[0] < 112 <= cached_counts[1] < cached_counts[2]


async def test_cache_salt_and_dropout_prevent_sharing(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))

    async def count_cached_tokens(**sampling):
        seq = build_sequence(model, list(range(10, 110)), 2, **sampling)
        await generate_ids(model, seq)
        return seq.num_cached_tokens

    assert [await count_cached_tokens(dropout=dropout) for dropout in (True, False, False, True)] == [0, 0, 96, 0]
    assert [await count_cached_tokens(cache_salt=salt) for salt in ("a", "b", "a")] == [0, 0, 96]


async def test_choices_share_one_prefill(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    step_sizes = record_step_sizes(model)
    choices = await model.complete(build_chat_request(make_text(300), n=8, max_tokens=1))
    assert sum(step_sizes) <= choices[0].prompt_tokens + 7 * 16


async def test_blocks_with_nan_are_not_cached(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    prompt_ids = list(range(10, 110))
    nan_hook = model.network.embed_tokens.register_forward_hook(lambda _module, _inputs, output: output * torch.nan)
    with nan_hook, pytest.raises(ServiceError):
        await generate_ids(model, build_sequence(model, prompt_ids))
    [output_ids] = await generate_ids(model, build_sequence(model, prompt_ids))
    assert len(output_ids) == 24


@pytest.mark.parametrize("temperature", [0, 0.3])
async def test_speculation_gives_same_output_in_fewer_steps(load, tmp_path, temperature):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    speculative_model = await load_generator(load, path, speculation=True)
    baseline_model = await load_generator(load, path, speculation=False)
    speculative_model.worker._scheduler._speculation = SpeculationBudget(8, 0.05)  # replaces the timed token cost
    speculative_steps = record_step_sizes(speculative_model)
    baseline_steps = record_step_sizes(baseline_model)
    # These settings give long runs of one token.
    sampling = {"logit_bias": {7: 30, 8: 22}, "temperature": temperature, "frequency_penalty": 0.1}
    [output_ids] = await generate_ids(speculative_model, build_sequence(speculative_model, [5, 6], 150, **sampling))
    [expected] = await generate_ids(baseline_model, build_sequence(baseline_model, [5, 6], 150, **sampling))
    assert output_ids == expected
    assert len(set(output_ids)) > 1
    assert len(speculative_steps) < 0.8 * len(baseline_steps)


async def test_speculation_stops_when_drafts_are_rejected(load, tmp_path):
    model = await load_generator(load, checkpoints.build_checkpoint(tmp_path, "llama"))
    step_sizes = record_step_sizes(model)
    await generate_ids(model, build_sequence(model, [5], 600, temperature=2))
    assert sum(step_sizes[300:]) < 1.05 * len(step_sizes[300:])


async def test_preemption_and_disconnects_leak_no_blocks(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    model = await load_generator(load, path, kv_cache_mb=0.25)
    baseline_model = await load_generator(load, path, prefix_cache=False)
    rng = random.Random(0)
    prefixes = [[9 + n] * 20 + [5, 6, 7] * 15 for n in range(3)]
    prompts = [rng.choice(prefixes) + rng.choices(range(10, 99), k=rng.randrange(30)) for _ in range(60)]
    seqs = [build_sequence(model, prompt, rng.choice([3, 30, 400]), dropout=rng.random() < 0.2) for prompt in prompts]

    async def run_client(client_seqs):
        for seq in client_seqs:
            async with aclosing(model.worker.stream([seq], 0)) as stream:
                async for _ in stream:
                    if len(seq.output_ids) > 20 + len(seq.prompt_ids) % 7 * 50:
                        break  # disconnects

    # Underestimate the output length, so that the scheduler admits too many sequences and must preempt.
    with mock.patch("deployments.engine.decode.sequence._EXPECTED_OUTPUT_TOKENS", 8):
        await asyncio.gather(*(run_client(seqs[index::6]) for index in range(6)))
    while model.worker._has_work():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    pool = model.worker._scheduler.block_pool
    assert sorted([*pool._free_blocks, *pool._evictable_blocks]) == list(range(pool.num_blocks))
    assert not pool._ref_counts
    assert set(pool._block_to_hash) == set(pool._evictable_blocks) == set(pool._hash_to_block.values())
    assert any(seq.was_preempted for seq in seqs)
    assert any(seq.num_cached_tokens for seq in seqs)
    assert any(len(seq.output_ids) < seq.max_new_tokens for seq in seqs)
    baseline_seqs = [
        build_sequence(baseline_model, seq.prompt_ids, len(seq.output_ids), dropout=seq.params.dropout) for seq in seqs
    ]
    assert await generate_ids(baseline_model, *baseline_seqs) == [seq.output_ids for seq in seqs]
