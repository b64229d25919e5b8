import platform

import numpy as np
import pytest
import torch
import transformers as hf

from deployments.common.errors import BadRequestError, SetupError
from deployments.engine.loader import check_gpu_memory
from deployments.schemas.verification.messages import Prompt
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_mixed_texts, make_text
from tests.support.models.label_scoring import load_scorer

TEMPLATE = "{passage}\n\nQuestion: {question}?"


async def assert_margins_match(model, oracle, tolerance=1e-4):
    """Assert that unbatched margins equal `oracle`'s within `tolerance`, and that batching preserves them."""
    prompts = [Prompt(inputs=text) for text in make_mixed_texts()]
    unbatched = [(await model.score_prompts([prompt])).signed_margins[0] for prompt in prompts]
    expected = [oracles.compute_signed_margin(*oracle, text) for text in make_mixed_texts()]
    np.testing.assert_allclose(unbatched, expected, atol=tolerance)
    np.testing.assert_allclose((await model.score_prompts(prompts)).signed_margins, unbatched, atol=1e-4)


@pytest.mark.parametrize("architecture", [*checkpoints.DECODERS, "t5", "mt5", "gpt2"])
async def test_margins_match_transformers(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    await assert_margins_match(await load_scorer(load, path), oracles.load_language_model(path))


@pytest.mark.parametrize("prequantized", [False, True])
@pytest.mark.parametrize(
    ("quantization", "dtype", "tolerance"),
    [("nf4", "float32", 1e-4), ("int8", "float32", 0.15), ("nf4", "bfloat16", 0.3), ("int8", "bfloat16", 0.3)],
)
async def test_quantized_margins_are_batch_invariant(
    load, device, tmp_path, quantization, dtype, tolerance, prequantized
):
    """Rounding to 8 or 16 bits magnifies the difference between two attention kernels, hence the tolerances."""
    pytest.importorskip("bitsandbytes")
    path = checkpoints.build_checkpoint(tmp_path / "base", "llama", initializer_range=0.1)
    oracle = oracles.load_language_model(path, getattr(torch, dtype), quantization, device.name)
    if prequantized:
        path = str(tmp_path / "saved")
        for part in oracle:
            part.save_pretrained(path)
    await assert_margins_match(await load_scorer(load, path, quantization=quantization, dtype=dtype), oracle, tolerance)
    if prequantized:
        with pytest.raises(SetupError, match=f"saved as {quantization}"):
            await load_scorer(load, path)


@pytest.mark.hub
@pytest.mark.parametrize("quantization", ["none", "nf4"])
async def test_real_flan_t5(load, device, quantization):
    name = "google/flan-t5-small"
    oracle = oracles.load_language_model(name, quantization=quantization.replace("none", ""), device=device.name)
    await assert_margins_match(await load_scorer(load, name, quantization=quantization), oracle)


@pytest.mark.parametrize("architecture", ["t5", "llama"])
async def test_w8a8_margins_are_close_and_batch_invariant(load, device, tmp_path, architecture):
    if device.gpus or platform.machine() != "x86_64":
        pytest.skip("w8a8 is for x86-64 CPUs")
    path = checkpoints.build_checkpoint(tmp_path, architecture, initializer_range=0.05)
    model = await load_scorer(load, path, quantization="w8a8")
    await assert_margins_match(model, oracles.load_language_model(path), tolerance=0.15)
    float32_model = await load_scorer(load, path)
    assert (await model.get_info()).weight_bytes < 0.8 * (await float32_model.get_info()).weight_bytes


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "mistral"])
async def test_shared_prefix_is_computed_once(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    model = await load_scorer(load, path)
    network, tokenizer = oracles.load_language_model(path)
    token_counts = []
    model.network.register_forward_hook(lambda _module, _inputs, output: token_counts.append(output.logits.shape[1]))
    prompts = [f"{make_text(100)} {make_text(word_count)}".strip() for word_count in (0, 0, 1, 5, 30, 60)]
    prompts += [f"{make_text(40, 1)} {suffix}" for suffix in "ab"]
    result = await model.score_prompts([Prompt(inputs=prompt) for prompt in prompts])
    expected = [oracles.compute_signed_margin(network, tokenizer, prompt) for prompt in prompts]
    np.testing.assert_allclose(result.signed_margins, expected, atol=1e-4)
    assert sum(token_counts) < 0.45 * sum(len(tokenizer(prompt).input_ids) for prompt in prompts)


async def test_first_answer_token_is_scored(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    model = await load_scorer(load, path, answers=("yes indeed", "no never"))
    expected = oracles.compute_signed_margin(*oracles.load_language_model(path), "the river")
    assert (await model.score_prompts([Prompt(inputs="the river")])).signed_margins == [
        pytest.approx(expected, abs=1e-4)
    ]


@pytest.mark.parametrize(
    ("answers", "message"), [(("yes it is", "yes but"), "same token"), (("zzz", "no"), "bare space")]
)
async def test_indistinguishable_answers_are_refused(load, tmp_path, answers, message):
    with pytest.raises(SetupError, match=message):
        await load_scorer(load, checkpoints.build_checkpoint(tmp_path, "t5"), answers=answers)


async def test_prompt_over_either_context_length_is_refused(load, tmp_path):
    short_context_path = checkpoints.build_checkpoint(tmp_path / "short", "llama", max_position_embeddings=100)
    model = await load_scorer(
        load, checkpoints.build_checkpoint(tmp_path / "long", "llama"), reference=short_context_path
    )
    for word_count, max_length in [(2000, 1024), (200, 100)]:
        with pytest.raises(BadRequestError, match=f"items.1: .* {max_length} tokens"):
            await model.score_prompts([Prompt(inputs="a"), Prompt(inputs=make_text(word_count))])


async def test_task_templates_chats_and_answers(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "gemma2")
    tasks = {
        "plain": {"template": TEMPLATE + "<end_of_turn>"},
        "chat": {"template": TEMPLATE, "chat": True, "answers": {"positive": "true", "negative": "false"}},
    }
    model = await load_scorer(load, path, tasks)
    network, tokenizer = oracles.load_language_model(path)
    fields = {"passage": "the {question} river", "question": "is it north"}
    messages = [{"role": "user", "content": TEMPLATE.format(**fields)}]
    chat_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    prompts = [Prompt(task="plain", fields=fields), Prompt(task="chat", fields=fields), Prompt(messages=messages)]
    expected = [
        oracles.compute_signed_margin(network, tokenizer, TEMPLATE.format(**fields) + "<end_of_turn>"),
        oracles.compute_signed_margin(network, tokenizer, chat_ids, "true", "false"),
        oracles.compute_signed_margin(network, tokenizer, chat_ids),
    ]
    np.testing.assert_allclose((await model.score_prompts(prompts)).signed_margins, expected, atol=1e-4)


async def test_fingerprint_covers_all_margin_inputs(load, tmp_path):
    pytest.importorskip("bitsandbytes")
    path = checkpoints.build_checkpoint(tmp_path / "a", "llama")

    async def load_fingerprint(path=path, template=TEMPLATE, **options):
        model = await load_scorer(load, path, {"task": {"template": template}}, **options)
        return (await model.score_prompts([])).model.fingerprints["task"]

    original = await load_fingerprint()
    assert (
        original.describe_change(await load_fingerprint(checkpoints.build_checkpoint(tmp_path / "copy", "llama")))
        is None
    )
    assert (
        original.describe_change(await load_fingerprint(checkpoints.build_checkpoint(tmp_path / "b", "llama", seed=1)))
        == "weights"
    )
    assert original.describe_change(await load_fingerprint(quantization="nf4")) == "quantization"
    assert original.describe_change(await load_fingerprint(dtype="bfloat16")) == "dtype"
    assert original.describe_change(await load_fingerprint(template=TEMPLATE + " ")) == "template"
    assert original.describe_change(await load_fingerprint(answers=("true", "false"))) == "answer_ids"
    drifted = original.model_copy(update={"probes": [margin + 0.05 for margin in original.probes]})
    assert "probe margins" in original.describe_change(drifted)


def test_oversized_model_is_refused_before_loading(tmp_path):
    llama_70b = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    hf.LlamaConfig(**llama_70b, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    gpu_bytes = 80 * 2**30
    with pytest.raises(SetupError, match=r"too large for its GPUs: the weights need 141\.1 GB"):
        check_gpu_memory(tmp_path, hf.AutoModelForCausalLM, "bfloat16", "none", [gpu_bytes])
    check_gpu_memory(tmp_path, hf.AutoModelForCausalLM, "bfloat16", "none", [gpu_bytes, gpu_bytes])
    check_gpu_memory(tmp_path, hf.AutoModelForCausalLM, "bfloat16", "nf4", [gpu_bytes])


def test_small_model_over_gpu_share_allows_cpu_fallback(tmp_path):
    hf.T5Config(d_model=768, d_ff=2048, num_layers=12, num_heads=12).save_pretrained(tmp_path)
    with pytest.raises(SetupError) as error_info:
        check_gpu_memory(tmp_path, hf.AutoModelForSeq2SeqLM, "float32", "none", [int(0.15 * 4e9)])
    assert type(error_info.value).__name__ == "GpuUnusableError"
