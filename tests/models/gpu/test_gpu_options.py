"""The GPU's code paths, against plain transformers: emulated on the CPU, and native on a GPU."""

from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers as hf
from pydantic import ValidationError

from deployments.common.errors import SetupError
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.generator import GeneratorConfig
from deployments.config.models.reranker import RerankerConfig
from deployments.config.models.verifier import LabelScorerConfig
from deployments.engine import cuda_graph
from deployments.engine.attention import padded, varlen
from deployments.engine.device import Device
from deployments.engine.layers import patch
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.generation.model import GenerationModel
from deployments.models.reranking.cross_encoder import CrossEncoderModel
from deployments.schemas.verification.messages import Prompt
from deployments.schemas.verification.task import TaskDefinition
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_mixed_texts, make_text
from tests.support.models import emulation
from tests.support.models.encoders import QUERY, embed_texts, rerank_documents
from tests.support.models.generation import (
    assert_greedy_matches,
    build_background_sequences,
    build_sequence,
    generate_ids,
    load_generator,
)
from tests.support.models.gpu import needs_gpu
from tests.support.models.label_scoring import load_scorer

# The first three batches share one graph, which must keep no state between replays. The last is too large for a graph.
BATCHES = [
    [make_text(20)],
    [make_text(3), make_text(9), make_text(9, 1)],
    [make_text(11), make_text(12)],
    ["hi"],
    [make_text(90 + n) for n in range(8)],
]


class Precision(NamedTuple):
    dtype: str
    atol: float


@pytest.fixture
def device(device, monkeypatch):
    if not device.gpus:
        monkeypatch.setattr(cuda_graph, "GraphRecorder", emulation.GraphRecorder)
        monkeypatch.setattr(varlen, "varlen_attn", emulation.emulate_varlen_attn)
        monkeypatch.setattr(patch, "supports_cpu_layers", lambda _: False)
    return replace(device, cuda_graphs=True)


class TestEncodeRunner:
    @pytest.fixture(params=["padded_attention", "cuda_graphs", "varlen_attention"])
    def option(self, request):
        return request.param

    @pytest.fixture
    def device(self, device, option):
        return replace(device, **{"cuda_graphs": False, option: True})

    @pytest.fixture
    def precision(self, device):
        """The real varlen kernel supports only half precision."""
        return Precision("float16", 0.03) if device.gpus and device.varlen_attention else Precision("float32", 1e-4)

    @pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "distilbert", "modernbert", "gemma3_text"])
    async def test_embeddings(self, load, tmp_path, precision, architecture):
        path = checkpoints.build_checkpoint(tmp_path, architecture, hf.AutoModel)
        model = await load(EmbeddingModel, EmbedderConfig(model=path, dtype=precision.dtype))
        expected = iter(oracles.compute_mean_vectors(path, [text for batch in BATCHES for text in batch]))
        for batch in BATCHES:
            vectors = await embed_texts(model, batch)
            np.testing.assert_allclose(vectors, [next(expected) for _ in batch], atol=precision.atol)

    @pytest.mark.parametrize("architecture", ["bert", "xlm-roberta"])
    async def test_pair_scores(self, load, tmp_path, precision, architecture):
        path = checkpoints.build_checkpoint(tmp_path, architecture, hf.AutoModelForSequenceClassification)
        model = await load(CrossEncoderModel, RerankerConfig(model=path, dtype=precision.dtype))
        for batch in BATCHES:
            expected = oracles.compute_pair_scores(path, QUERY, batch)
            np.testing.assert_allclose((await rerank_documents(model, batch)).scores, expected, atol=precision.atol)

    @pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma2"])
    async def test_answer_logits_with_shared_prefix(self, load, tmp_path, precision, architecture):
        path = checkpoints.build_checkpoint(tmp_path, architecture)
        model = await load_scorer(load, path, dtype=precision.dtype)
        hf_model, _ = oracles.load_language_model(path)
        for batch in BATCHES:
            prompts = [f"{make_text(30)} {text}" for text in batch]
            encoded = model._encode([Prompt(inputs=prompt) for prompt in prompts], [TaskDefinition()] * len(prompts))
            sequences = model._scorer.mark_shared_prefix(encoded)
            with torch.inference_mode():  # bypass the batcher, which runs half precision unbatched
                logits = model._scorer.forward(sequences)[:, : len(model._output_token_ids)]
            expected = [
                oracles.compute_answer_logits(hf_model, tokens.ids)[model._output_token_ids] for tokens in sequences
            ]
            np.testing.assert_allclose(logits, np.stack(expected), atol=3 * precision.atol)

    @pytest.mark.parametrize("architecture", ["t5", "qwen3", "gemma2"])
    @pytest.mark.parametrize("option", ["padded_attention"])
    @pytest.mark.parametrize("limits", [{}, {"_MAX_GROUPED_LENGTH": 100, "_MAX_KEYS": 200}])
    async def test_margins_with_attention_groups(self, load, tmp_path, monkeypatch, architecture, limits):
        for name, limit in limits.items():
            monkeypatch.setattr(padded, name, limit)
        path = checkpoints.build_checkpoint(tmp_path, architecture)
        prompts = [f"{make_text(30)} {text}" for text in make_mixed_texts()] + ["hi"]
        model = await load_scorer(load, path)
        predictions = await model.score_prompts([Prompt(inputs=prompt) for prompt in prompts])
        oracle = oracles.load_language_model(path)
        expected = [oracles.compute_signed_margin(*oracle, prompt) for prompt in prompts]
        np.testing.assert_allclose(predictions.signed_margins, expected, atol=1e-4)

    @pytest.mark.parametrize("architecture", ["t5", "mpnet"])
    @pytest.mark.parametrize("option", ["cuda_graphs", "varlen_attention"])
    async def test_unsupported_architecture_is_rejected(self, load, tmp_path, architecture):
        path = checkpoints.build_checkpoint(tmp_path, architecture, hf.AutoModel)
        with pytest.raises(SetupError, match=f"does not apply to this use of {architecture}"):
            await load(EmbeddingModel, EmbedderConfig(model=path))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma", "gemma2", "gemma3"])
async def test_greedy_equals_generate(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    if architecture == "gemma3":  # as in real checkpoints, the image token is within the vocabulary
        hf.AutoConfig.from_pretrained(path, image_token_index=0).save_pretrained(path)
    stop_token = "<end_of_turn>" if "gemma" in architecture else "<|im_end|>"
    model = await load_generator(load, path, batch_tokens=256, kv_cache_mb=2)
    await assert_greedy_matches(model, path, [make_text(230)], stop_token)


async def test_graphs_match_eager_with_preemption_and_stale_blocks(load, device, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "gemma2")
    graph_model = await load_generator(load, path, kv_cache_mb=0.5)
    config = GeneratorConfig(model=path, instruction="", dtype="float32")
    eager_model = GenerationModel(config, replace(device, cuda_graphs=False))
    for layer_cache in graph_model.worker._runner._cache.layer_caches:
        layer_cache.fill_(torch.nan)

    def build_sequences():
        long_seqs = [
            build_sequence(eager_model, [7 + n] * 110, 160, temperature=0.7, dropout=n > 0, seed=(7, n))
            for n in range(5)
        ]
        return [*long_seqs, *build_background_sequences(eager_model)]

    with closing(eager_model.worker):
        graph_ids = await generate_ids(graph_model, *build_sequences())
        assert graph_ids == await generate_ids(eager_model, *build_sequences())


@pytest.mark.parametrize(
    ("config_class", "options", "message"),
    [
        (EmbedderConfig, {"varlen_attention": True}, "needs dtype"),
        (EmbedderConfig, {"cuda_graphs": True, "gpu": 2}, "one GPU"),
        (LabelScorerConfig, {"cuda_graphs": True, "quantization": "nf4"}, "quantized"),
        (GeneratorConfig, {"varlen_attention": True, "dtype": "float16", "instruction": ""}, "varlen_attention"),
    ],
)
def test_incompatible_options_are_rejected(config_class, options, message):
    with pytest.raises(ValidationError, match=message):
        config_class(model="any", **options)


@contextmanager
def raise_on_host_sync(network):
    """Make any host synchronization within a forward pass of `network` raise."""
    pre_hook = network.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    post_hook = network.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    with pre_hook, post_hook:
        yield


@pytest.mark.gpu
@needs_gpu
async def test_forward_pass_has_no_host_sync(tmp_path):
    device = Device.claim(2, 1)
    path = checkpoints.build_checkpoint(tmp_path / "reranker", "bert", hf.AutoModelForSequenceClassification)
    reranker = CrossEncoderModel(RerankerConfig(model=path), device)
    path = checkpoints.build_checkpoint(tmp_path / "generator", "gemma2")
    generator = GenerationModel(GeneratorConfig(model=path, instruction=""), device)
    with closing(reranker.worker), raise_on_host_sync(reranker.network.base_model.encoder):
        assert len((await rerank_documents(reranker, BATCHES[1])).scores) == 3
    with closing(generator.worker), raise_on_host_sync(generator.network):
        assert all(await generate_ids(generator, *build_background_sequences(generator)))
