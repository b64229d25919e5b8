"""Checkpoints, inputs and builds of torch that would otherwise give wrong numbers, or take unbounded time."""

import asyncio
import platform
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from deployments.common.errors import BadRequestError, SetupError
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.reranker import RerankerConfig
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.reranking.cross_encoder import CrossEncoderModel
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.verification.messages import Prompt
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_text
from tests.support.models.encoders import embed_texts, rerank_documents
from tests.support.models.generation import build_chat_request, load_generator
from tests.support.models.label_scoring import load_scorer


async def load_random_embedder(load, model_directory, **options):
    path = checkpoints.build_checkpoint(model_directory, "bert", hf.AutoModel)
    return await load(EmbeddingModel, EmbedderConfig(model=path, **options))


@pytest.mark.parametrize(
    ("file_name", "auto_map"),
    [
        ("config.json", {"AutoModel": "modeling_qwen.Qwen2Model"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["a.B", None]}),
    ],
)
async def test_custom_code_variant_is_refused(load, tmp_path, file_name, auto_map):
    path = checkpoints.build_checkpoint(tmp_path, "qwen2")
    checkpoints.edit_json(tmp_path / file_name, auto_map=auto_map)
    for coroutine in (
        load(EmbeddingModel, EmbedderConfig(model=path)),
        load_generator(load, path),
        load_scorer(load, path),
    ):
        with pytest.raises(SetupError, match="custom code"):
            await coroutine


async def test_ported_architecture_ignores_auto_map(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "phi3", hf.AutoModel)
    expected = oracles.compute_mean_vectors(path, ["the river"])
    checkpoints.edit_json(tmp_path / "config.json", auto_map={"AutoModel": "modeling_phi3.Phi3Model"})
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    np.testing.assert_allclose(await embed_texts(model, ["the river"]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "auto_class"),
    [(name, hf.AutoModelForMaskedLM) for name in ("bert", "roberta", "distilbert", "modernbert", "deberta-v2")]
    + [("qwen3", hf.AutoModelForCausalLM), ("t5", hf.AutoModelForSeq2SeqLM)],
)
async def test_unused_head_is_ignored_and_unknown_weight_is_refused(load, tmp_path, architecture, auto_class):
    config = EmbedderConfig(model=checkpoints.build_checkpoint(tmp_path, architecture, auto_class))
    assert (await embed_texts(await load(EmbeddingModel, config), ["a"])).shape == (1, 64)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    save_file(weights | {"linear.weight": torch.ones(8, 64)}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"ignore its linear\.weight"):
        await load(EmbeddingModel, config)


async def test_gemma_1_uses_tanh_gelu_despite_legacy_config(load, tmp_path, monkeypatch):
    path = checkpoints.build_checkpoint(tmp_path, "gemma")
    expected = oracles.compute_signed_margin(*oracles.load_language_model(path), make_text(20))
    checkpoints.edit_json(tmp_path / "config.json", hidden_act="gelu")
    monkeypatch.setattr(hf.GemmaConfig, "__post_init__", hf.PreTrainedConfig.__post_init__, raising=False)
    scorer = await load_scorer(load, path)
    [margin] = (await scorer.score_prompts([Prompt(inputs=make_text(20))])).signed_margins
    assert margin == pytest.approx(expected, abs=2e-5)


async def test_out_of_range_token_fails_only_its_request(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    tokenizer = hf.AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens(["<image_soft_token>"])
    tokenizer.save_pretrained(path)
    embedder = await load(EmbeddingModel, EmbedderConfig(model=path))
    generator = await load_generator(load, path)
    scorer = await load_scorer(load, path)
    for call in [
        embed_texts(embedder, ["a", "b <image_soft_token>"]),
        generator.complete(build_chat_request("<image_soft_token>")),
        scorer.score_prompts([Prompt(inputs="<image_soft_token>")]),
    ]:
        with pytest.raises(BadRequestError, match="holds the token <image_soft_token>"):
            await call
    assert not any(model.worker.needs_health_probe for model in (embedder, generator, scorer))


async def test_request_max_length_is_bounded_by_config_and_prompt(load, tmp_path):
    model = await load_random_embedder(load, tmp_path, max_length=16, prompts={"query": make_text(8) + " "})
    result = await model.embed(EmbedRequest(texts=[make_text(50)], max_length=200))
    assert (result.lengths, result.truncated) == ([16], [0])
    with pytest.raises(BadRequestError, match="prompt alone"):
        await embed_texts(model, [make_text(50)], max_length=8, prompt_name="query")


class TokenizerSpy:
    """Wrap a tokenizer to count the characters that it encodes, and to delay each call by `delay_s`."""

    def __init__(self, tokenizer, delay_s=0):
        self.tokenizer = tokenizer
        self.delay_s = delay_s
        self.character_count = 0
        self.started = threading.Event()

    def encode_batch_fast(self, texts, **options):
        self.started.set()
        self.character_count += sum(map(len, texts))
        time.sleep(self.delay_s)
        return self.tokenizer.encode_batch_fast(texts, **options)

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)


@pytest.mark.parametrize("filler", ["x", " ", "0123456789abcdef"])
async def test_huge_text_with_few_tokens_is_partially_tokenized(load, tmp_path, filler):
    huge_text = "the " + filler * (1_000_000 // len(filler)) + " river"
    path = checkpoints.build_checkpoint(tmp_path / "reranker", "bert", hf.AutoModelForSequenceClassification)
    embedder = await load_random_embedder(load, tmp_path / "embedder")
    reranker = await load(CrossEncoderModel, RerankerConfig(model=path))
    embedder_spy = embedder.tokenizer.backend_tokenizer = TokenizerSpy(embedder.tokenizer.backend_tokenizer)
    reranker_spy = reranker.tokenizer._aliased_tokenizer = TokenizerSpy(reranker.tokenizer._aliased_tokenizer)
    expected = [] if filler == " " else [0]  # whitespace yields no tokens, so that text is not truncated
    assert (await embedder.embed(EmbedRequest(texts=[huge_text]))).truncated == expected
    assert (await rerank_documents(reranker, [huge_text])).truncated == expected
    assert max(embedder_spy.character_count, reranker_spy.character_count) < 30_000


async def test_oversized_prompt_is_refused_before_tokenization(load, tmp_path):
    model = await load_scorer(load, checkpoints.build_checkpoint(tmp_path, "t5"))
    model.tokenizer.backend_tokenizer = TokenizerSpy(model.tokenizer.backend_tokenizer)
    with pytest.raises(BadRequestError, match="512 tokens"):
        await model.score_prompts([Prompt(inputs="東" * 1_000_000)])
    assert model.tokenizer.backend_tokenizer.character_count == 0


async def test_cancellation_stops_tokenization(load, tmp_path):
    model = await load_random_embedder(load, tmp_path)
    model.tokenizer.backend_tokenizer = spy = TokenizerSpy(model.tokenizer.backend_tokenizer, delay_s=0.02)
    embed_task = asyncio.create_task(embed_texts(model, ["x" * 10_000] * 500))
    await asyncio.to_thread(spy.started.wait)
    embed_task.cancel()
    await asyncio.get_running_loop().shutdown_default_executor()
    assert spy.character_count < 500 * 10_000 / 5


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the private operators are for x86-64 CPUs")
def test_faulty_private_operators_are_not_used(tmp_path):
    code = """
import asyncio, sys, types, numpy, torch
from deployments.config.models.embedder import EmbedderConfig
from deployments.engine.device import Device
from deployments.schemas.embedding import EmbedRequest
from deployments.models.embedding.dense import EmbeddingModel
from tests.support import oracles
original = torch.ops.mkldnn._linear_pointwise.default
torch.ops.mkldnn._linear_pointwise = types.SimpleNamespace(default=lambda *args: original(*args) * 1.5)
torch.ops.onednn.qlinear_prepack = torch.ops.quantized.linear_prepack_fp16 = None
for quantization in ("none", "w8a8"):
    model = EmbeddingModel(EmbedderConfig(model=sys.argv[1], quantization=quantization), Device(1))
    vectors = asyncio.run(model.embed(EmbedRequest(texts=["the river"]))).vectors
    numpy.testing.assert_allclose(vectors, oracles.compute_mean_vectors(sys.argv[1], ["the river"]), atol=1e-4)
"""
    path = checkpoints.build_checkpoint(tmp_path, "bert", hf.AutoModel)
    process = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "does not work on torch" in process.stderr, process.stderr


async def test_sentencepiece_only_checkpoint_loads(load, tmp_path):
    import sentencepiece

    path = checkpoints.build_checkpoint(tmp_path, "t5", hf.AutoModelForTextEncoding, vocab_size=200)
    for tokenizer_file in tmp_path.glob("tokenizer*"):
        tokenizer_file.unlink()
    options = {"vocab_size": 60, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
    corpus = iter(make_text(30, seed) for seed in range(200))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=corpus, model_prefix=tmp_path / "spiece", **options)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model")).encode("the river")
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    result = await model.embed(EmbedRequest(texts=["the river"]))
    assert result.lengths == [len(pieces) + 1]
