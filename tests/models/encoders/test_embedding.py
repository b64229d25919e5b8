import asyncio

import numpy as np
import pytest
import transformers as hf

from deployments.common.errors import BadRequestError, SetupError
from deployments.config.models.embedder import EmbedderConfig
from deployments.models.embedding.dense import EmbeddingModel
from deployments.schemas.embedding import EmbedRequest
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_mixed_texts, make_text
from tests.support.models.encoders import embed_texts

ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "mpnet", "deberta-v2", "t5"]


async def assert_vectors_match(model, texts, expected, **options):
    """Assert that `texts` embed as `expected`, unbatched and in two concurrent requests."""
    unbatched = [(await embed_texts(model, [text], **options))[0] for text in texts]
    np.testing.assert_allclose(unbatched, expected, atol=1e-4)
    batched = await asyncio.gather(embed_texts(model, texts, **options), embed_texts(model, texts[::-1], **options))
    np.testing.assert_allclose(batched, [expected, expected[::-1]], atol=1e-4)


def build_sentence_checkpoint(
    directory, architecture="bert", pooling="mean", extra_modules=(), include_prompt=True, **options
):
    """Save a random sentence-transformers checkpoint. Return its path and the library's model."""
    st = pytest.importorskip("sentence_transformers")
    modules = st.sentence_transformer.modules
    checkpoints.build_checkpoint(directory / "base", architecture, hf.AutoModel)
    (directory / "base" / "chat_template.jinja").unlink(missing_ok=True)
    base = modules.Transformer(str(directory / "base"), max_seq_length=100)
    stack = [
        base,
        modules.Pooling(64, pooling, include_prompt),
        *(build_module(modules) for build_module in extra_modules),
    ]
    oracle = st.SentenceTransformer(modules=stack, device="cpu", **options)
    oracle.save(str(directory / "saved"), create_model_card=False)
    return str(directory / "saved"), oracle


@pytest.mark.parametrize("architecture", [*ENCODERS, "qwen3", "gemma2", "mistral"])
async def test_bare_checkpoint_is_mean_pooled(load, tmp_path, architecture):
    auto_class = hf.AutoModelForTextEncoding if architecture == "t5" else hf.AutoModel
    path = checkpoints.build_checkpoint(tmp_path, architecture, auto_class)
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    texts = [*make_mixed_texts(), "a <pad> inside", make_text(900)]
    await assert_vectors_match(model, texts, oracles.compute_mean_vectors(path, texts, model.max_length, auto_class))


async def test_bidirectional_gemma(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "gemma3_text", hf.AutoModel, use_bidirectional_attention=True)
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    await assert_vectors_match(model, make_mixed_texts(), oracles.compute_mean_vectors(path, make_mixed_texts()))


@pytest.mark.parametrize(
    ("architecture", "pooling"),
    [("bert", "cls"), ("bert", "max"), ("mpnet", "cls"), ("qwen3", "lasttoken"), ("bert", ("cls", "mean"))],
)
async def test_checkpoint_pooling_and_max_length_apply(load, tmp_path, architecture, pooling):
    path, oracle = build_sentence_checkpoint(tmp_path, architecture, pooling)
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    await assert_vectors_match(model, make_mixed_texts(), oracle.encode(make_mixed_texts(), normalize_embeddings=True))
    assert (await model.embed(EmbedRequest(texts=make_mixed_texts()))).truncated[0] == 1


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_dense_layers_and_prompts(load, tmp_path, include_prompt):
    extra_modules = [
        lambda modules: modules.Dense(64, 24),
        lambda modules: modules.Normalize(),
        lambda modules: modules.Dense(24, 16, bias=False),
    ]
    prompts = {"prompts": {"query": "Query of the city ", "document": "Document "}, "default_prompt_name": "document"}
    path, oracle = build_sentence_checkpoint(
        tmp_path, extra_modules=extra_modules, include_prompt=include_prompt, **prompts
    )
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    texts = make_mixed_texts()
    await assert_vectors_match(model, texts, oracle.encode(texts, normalize_embeddings=True))
    queries = oracle.encode_query(texts, normalize_embeddings=True)
    await assert_vectors_match(model, texts, queries, prompt_name="query")
    await assert_vectors_match(model, texts, queries, input_type="query")


async def test_config_overrides_pooling_and_prompt(load, tmp_path):
    path, _ = build_sentence_checkpoint(tmp_path, pooling="cls")
    config = EmbedderConfig(model=path, pooling="mean", prompts={"custom": "the river "}, default_prompt="custom")
    expected = oracles.compute_mean_vectors(path, ["the river is small"])
    np.testing.assert_allclose(await embed_texts(await load(EmbeddingModel, config), ["is small"]), expected, atol=1e-4)


async def test_unsupported_module_is_refused(load, tmp_path):
    path, _ = build_sentence_checkpoint(tmp_path, extra_modules=[lambda modules: modules.LayerNorm(64)])
    with pytest.raises(SetupError, match="LayerNorm"):
        await load(EmbeddingModel, EmbedderConfig(model=path))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
async def test_real_checkpoints(load, name):
    oracle = pytest.importorskip("sentence_transformers").SentenceTransformer(name, device="cpu")
    texts = [*make_mixed_texts(), "", " spaced ", "title [SEP] abstract", make_text(700)]
    await assert_vectors_match(await load(EmbeddingModel, EmbedderConfig(model=name)), texts, oracle.encode(texts))


async def test_max_length_truncation_side_and_dimensions(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "xlm-roberta", hf.AutoModel)
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    long_text = make_text(50)
    start_vectors, end_vectors, full_vectors = await asyncio.gather(
        embed_texts(model, [long_text], max_length=12),
        embed_texts(model, [long_text], max_length=12, truncate="start"),
        embed_texts(model, [long_text]),
    )
    words = long_text.split()
    expected = oracles.compute_mean_vectors(path, [" ".join(words[:10]), " ".join(words[-10:]), long_text])
    np.testing.assert_allclose(np.concatenate([start_vectors, end_vectors, full_vectors]), expected, atol=1e-4)
    reduced_vector = (await embed_texts(model, [long_text], dimensions=32))[0]
    np.testing.assert_allclose(reduced_vector, full_vectors[0, :32] / np.linalg.norm(full_vectors[0, :32]), atol=1e-6)
    for options, message in [
        ({"max_length": 257}, "max_length.* 256"),
        ({"dimensions": 65}, "dimensions.* 64"),
        ({"max_length": 12, "truncate": "none"}, "input 0"),
        ({"prompt_name": "other"}, "prompt_name"),
    ]:
        with pytest.raises(BadRequestError, match=message):
            await embed_texts(model, [long_text], **options)


async def test_text_after_long_whitespace_is_encoded(load, tmp_path):
    model = await load(
        EmbeddingModel, EmbedderConfig(model=checkpoints.build_checkpoint(tmp_path, "bert", hf.AutoModel))
    )
    padded_vector, expected = await embed_texts(model, ["the" + " " * 100_000 + "river", "the river"])
    np.testing.assert_allclose(padded_vector, expected, atol=1e-6)


async def test_remote_code_is_never_run(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "bert", hf.AutoModel)
    checkpoints.edit_json(tmp_path / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.C"})
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SetupError, match="custom code"):
        await load(EmbeddingModel, EmbedderConfig(model=path))
    assert not (tmp_path / "ran").exists()
