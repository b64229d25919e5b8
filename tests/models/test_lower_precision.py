"""Each lower precision gives outputs that are close to float32's, but not equal to them."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import transformers as hf

from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.reranker import RerankerConfig
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.reranking.cross_encoder import CrossEncoderModel
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_mixed_texts
from tests.support.models.encoders import QUERY, embed_texts, rerank_documents
from tests.support.models.generation import (
    build_chat_request,
    build_request_sequences,
    build_sequence,
    build_user_messages,
    generate_ids,
    load_generator,
)


@pytest.fixture(params=["w8a8", "bfloat16", "float16"])
def precision(request, device):
    if request.param != "w8a8":
        return {"dtype": request.param}
    if device.gpus or platform.machine() != "x86_64":
        pytest.skip("w8a8 is for x86-64 CPUs")
    return {"quantization": "w8a8"}


async def test_embeddings_are_close_to_float32(load, tmp_path, precision):
    path = checkpoints.build_checkpoint(tmp_path, "bert", hf.AutoModel)
    model = await load(EmbeddingModel, EmbedderConfig(model=path, **precision))
    vectors = await embed_texts(model, make_mixed_texts())
    assert 1e-5 < np.abs(vectors - oracles.compute_mean_vectors(path, make_mixed_texts())).max() < 0.03


async def test_rerank_scores_are_close_to_float32(load, tmp_path, precision):
    path = checkpoints.build_checkpoint(tmp_path, "bert", hf.AutoModelForSequenceClassification)
    model = await load(CrossEncoderModel, RerankerConfig(model=path, **precision))
    result = await rerank_documents(model, make_mixed_texts())
    expected = np.array(oracles.compute_pair_scores(path, QUERY, make_mixed_texts()))
    assert 1e-5 < np.abs(result.scores - expected).max() < 0.06


@pytest.mark.skipif(platform.machine() != "x86_64", reason="w8a8 is for x86-64 CPUs")
def test_w8a8_does_not_overflow_without_vnni():
    code = """
import torch
from deployments.engine.layers.linear import W8A8Linear
torch.manual_seed(0)
weight = torch.randn(96, 256).sign()
x = torch.randn(7, 256).sign() + 3
print(float((W8A8Linear(weight, None, W8A8Linear.get_max_weight_code())(x) - x @ weight.T).abs().max()))
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) < 0.01


async def test_nf4_generator_matches_transformers(load, device, tmp_path):
    pytest.importorskip("bitsandbytes")
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    model = await load_generator(load, path, quantization="nf4")
    oracle = oracles.load_language_model(path, quantization="nf4", device=device.name)
    expected, _ = oracles.generate_greedy(*oracle, build_user_messages("hi"), 24, ["<|im_end|>"])
    assert await generate_ids(model, *build_request_sequences(model, build_chat_request(temperature=0))) == [expected]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="w8a8 is for x86-64 CPUs")
async def test_w8a8_generator_is_close_and_reproducible(load, device, tmp_path):
    if device.gpus:
        pytest.skip("w8a8 is for CPUs")
    path = checkpoints.build_checkpoint(tmp_path, "llama", initializer_range=0.05)
    float32_model = await load_generator(load, path, quantization="none")
    quantized_model = await load_generator(load, path, quantization="w8a8")

    async def compute_prompt_logprobs(model):
        sequence = build_sequence(model, list(range(10, 90)), 0, prompt_logprobs=True)
        [output] = await model.worker.complete([sequence])
        return np.array([token.logprob for token in output.scored_tokens])

    expected = await compute_prompt_logprobs(float32_model)
    actual = await compute_prompt_logprobs(quantized_model)
    assert len(expected) == 79
    assert 1e-4 < np.abs(expected - actual).max() < 0.05
    replies = [(await quantized_model.complete(build_chat_request("hi " * 40, seed=1)))[0] for _ in range(2)]
    assert replies[0].text == replies[1].text
    assert not replies[1].cached_tokens
