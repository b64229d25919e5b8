"""Sparse and per-token vectors, against sentence-transformers."""

import asyncio

import numpy as np
import pytest
import transformers as hf

from deployments.config.models.embedder import EmbedderConfig, SparseEmbedderConfig
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.embedding.sparse import SparseEmbeddingModel
from deployments.schemas.embedding import TextsRequest
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_mixed_texts, make_text
from tests.support.models.encoders import embed_texts

st = pytest.importorskip("sentence_transformers")
TEXTS = [*make_mixed_texts(), make_text(600)]


async def embed_unbatched_and_batched(embed):
    unbatched = [(await embed(TextsRequest(texts=text))).arrays[0] for text in TEXTS]
    return unbatched, (await embed(TextsRequest(texts=TEXTS))).arrays


@pytest.mark.parametrize(
    ("architecture", "pooling"),
    [
        ("bert", None),
        ("distilbert", None),
        ("xlm-roberta", ("max", "log1p_relu")),
        ("bert", ("sum", "relu")),
        ("modernbert", None),
    ],
)
async def test_sparse_vectors(load, tmp_path, architecture, pooling):
    path = checkpoints.build_checkpoint(tmp_path / "base", architecture, hf.AutoModelForMaskedLM)
    oracle = st.SparseEncoder(path, device="cpu")
    if pooling:
        oracle[1].pooling_strategy, oracle[1].activation_function = pooling
        path = str(tmp_path / "saved")
        oracle.save(path, create_model_card=False)
    model = await load(SparseEmbeddingModel, SparseEmbedderConfig(model=path))
    expected = oracle.encode(TEXTS).to_dense()
    for arrays in await embed_unbatched_and_batched(model.embed_sparse):
        actual = np.zeros(expected.shape)
        for row, (indices, values) in zip(actual, arrays, strict=True):
            row[indices.astype(int)] = values
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("architecture", ["bert", "mpnet"])
async def test_token_vectors_concurrent_with_pooled_vectors(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture, hf.AutoModel)
    model = await load(EmbeddingModel, EmbedderConfig(model=path, max_length=256))
    expected = st.SentenceTransformer(path, device="cpu").encode(TEXTS, output_value="token_embeddings")
    actual, pooled = await asyncio.gather(
        embed_unbatched_and_batched(model.embed_all), embed_texts(model, make_mixed_texts() * 20)
    )
    np.testing.assert_allclose(pooled[:8], oracles.compute_mean_vectors(path, make_mixed_texts()), atol=1e-4)
    for arrays in actual:
        for vectors, expected_vectors in zip(arrays, expected, strict=True):
            np.testing.assert_allclose(vectors, expected_vectors, atol=1e-4)
