"""Defaults that follow the checkpoint: the truncation side, the tokenizer's backend and the dtype."""

import numpy as np
import pytest
import torch
import transformers as hf

from deployments.common.errors import SetupError
from deployments.config.models.classifier import ClassifierConfig
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.reranker import LlmRerankerConfig, RerankerConfig
from deployments.engine.device import Device
from deployments.engine.tokenizer import TextTokenizer
from deployments.models.classification import ClassificationModel
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.reranking.cross_encoder import CrossEncoderModel
from deployments.models.reranking.llm import LlmRerankingModel
from deployments.schemas.classification import ClassifyRequest
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.reranking import RerankRequest
from tests.support import checkpoints, oracles
from tests.support.models.encoders import RECIPES

LONG_TEXT = checkpoints.make_text(600)


def build_left_truncating_checkpoint(directory, architecture, auto_class=None):
    path = checkpoints.build_checkpoint(directory, architecture, auto_class)
    checkpoints.edit_json(directory / "tokenizer_config.json", truncation_side="left")
    return path


async def test_embedder_uses_checkpoint_truncation_side(load, tmp_path):
    path = build_left_truncating_checkpoint(tmp_path / "left", "bert", hf.AutoModel)
    model = await load(EmbeddingModel, EmbedderConfig(model=path, max_length=32))
    result = await model.embed(EmbedRequest(texts=[LONG_TEXT]))
    np.testing.assert_allclose(result.vectors, oracles.compute_mean_vectors(path, [LONG_TEXT], 32), atol=1e-4)
    right_path = checkpoints.build_checkpoint(tmp_path / "right", "bert", hf.AutoModel)
    result = await model.embed(EmbedRequest(texts=[LONG_TEXT], truncate="end"))
    np.testing.assert_allclose(result.vectors, oracles.compute_mean_vectors(right_path, [LONG_TEXT], 32), atol=1e-4)


async def test_classifier_and_cross_encoder_use_checkpoint_truncation_side(load, tmp_path):
    path = build_left_truncating_checkpoint(tmp_path, "bert", hf.AutoModelForSequenceClassification)
    expected = pytest.approx(oracles.compute_pair_scores(path, "the river", [LONG_TEXT], 256)[0], abs=1e-4)
    classifier = await load(ClassificationModel, ClassifierConfig(model=path))
    assert (await classifier.classify(ClassifyRequest(inputs=[["the river", LONG_TEXT]]))).scores[0][1] == expected
    reranker = await load(CrossEncoderModel, RerankerConfig(model=path))
    request = RerankRequest(query="the river", documents=[LONG_TEXT])
    assert (await reranker.rerank(request)).scores[0] == expected


async def test_llm_reranker_uses_checkpoint_truncation_side(load, tmp_path):
    recipe = RECIPES["monot5"]
    model = await load(
        LlmRerankingModel, LlmRerankerConfig(model=build_left_truncating_checkpoint(tmp_path, "t5"), recipe=recipe)
    )
    request = RerankRequest(query="the river", documents=[LONG_TEXT])
    logits = {}
    for side in (None, "start", "end"):
        [logits[side]] = (await model.rerank(request.model_copy(update={"truncate": side}))).logits
    assert logits[None] == pytest.approx(logits["start"], abs=1e-5)
    assert logits[None] != pytest.approx(logits["end"], abs=1e-3)


def test_python_only_tokenizer_is_refused(tmp_path):
    hf.ByT5Tokenizer().save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="ByT5Tokenizer, is Python-only"):
        TextTokenizer(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "major_version", "expected"),
    [("gemma3_text", 7, "float32"), ("gemma2", 7, "float32"), ("llama", 7, "float16"), ("gemma3", 8, "bfloat16")],
)
def test_generation_dtype_avoids_float16_overflow(monkeypatch, model_type, major_version, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major_version, 0))
    assert Device(threads=1, gpus=1).get_generation_dtype(model_type) == expected
