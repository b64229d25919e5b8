"""Text that a tokenizer maps to its unknown token."""

import numpy as np
import pytest
import transformers as hf

from deployments.common.errors import UnencodableTextError
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.reranker import LlmRerankerConfig, RerankerConfig
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.reranking.cross_encoder import CrossEncoderModel
from deployments.models.reranking.llm import LlmRerankingModel
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.reranking import RerankRequest
from deployments.schemas.verification.messages import Prompt
from tests.support import checkpoints, oracles
from tests.support.checkpoints import make_text
from tests.support.models.encoders import RECIPES
from tests.support.models.label_scoring import load_scorer

CHINESE = "巴黎是法国的首都。"
QUESTION = "is Paris the capital of France"
TEMPLATE = f"{make_text(60)} {{passage}} {{question}}"


async def load_template_scorer(load, stand_in, reference):
    return await load_scorer(load, stand_in, {"task": {"template": TEMPLATE}}, reference=reference)


def make_prompt(passage):
    return Prompt(task="task", fields={"passage": passage, "question": QUESTION})


async def test_verifier_refuses_unencodable_text_before_inference(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "t5")
    model = await load_template_scorer(load, path, path)
    forward_calls = []
    model.network.register_forward_hook(lambda *_: forward_calls.append(1))
    messages = [{"role": "system", "content": make_text(60)}, {"role": "user", "content": CHINESE}]
    for prompt, parameter in [
        (make_prompt(CHINESE), "fields.passage"),
        (make_prompt("👍"), "fields.passage"),
        (make_prompt("Париж столица Франции"), "fields.passage"),
        (Prompt(inputs=f"{CHINESE} Question: {QUESTION}? Answer yes or no."), "inputs"),
        (Prompt(inputs=f"{make_text(300)} {CHINESE * 5}"), "inputs"),
        (Prompt(messages=messages), "messages.1"),
    ]:
        with pytest.raises(UnencodableTextError, match=rf"^items\.1: {parameter}: .* cannot encode") as error_info:
            await model.score_prompts([make_prompt("the river"), prompt])
        assert str(error_info.value).isascii()
    assert not forward_calls


async def test_verifier_accepts_isolated_unknown_tokens(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "t5")
    model = await load_template_scorer(load, path, path)
    oracle = oracles.load_language_model(path)
    passages = ["", "{}", "yes 😍😍😍😍😍😍😍", "the naïve patient", f"{make_text(40)} (北京大学) {make_text(10)}"]
    expected = [
        oracles.compute_signed_margin(*oracle, TEMPLATE.format(passage=passage, question=QUESTION))
        for passage in passages
    ]
    np.testing.assert_allclose(
        (await model.score_prompts(list(map(make_prompt, passages)))).signed_margins, expected, atol=1e-4
    )


async def test_stand_in_refuses_text_that_reference_cannot_encode(load, tmp_path):
    byte_level = checkpoints.build_checkpoint(tmp_path / "llama", "llama")
    model = await load_template_scorer(load, byte_level, byte_level)
    assert (await model.score_prompts([make_prompt(CHINESE)])).predictions[0].decision in ("YES", "NO")
    model = await load_template_scorer(load, byte_level, checkpoints.build_checkpoint(tmp_path / "t5", "t5"))
    with pytest.raises(UnencodableTextError):
        await model.score_prompts([make_prompt(CHINESE)])


async def test_rerankers_refuse_unencodable_query_but_not_document(load, tmp_path):
    bert = checkpoints.build_checkpoint(tmp_path / "bert", "bert", hf.AutoModelForSequenceClassification)
    recipe = RECIPES["query-likelihood"]
    for model in [
        await load(CrossEncoderModel, RerankerConfig(model=bert)),
        await load(
            LlmRerankingModel,
            LlmRerankerConfig(model=checkpoints.build_checkpoint(tmp_path / "t5", "t5"), recipe=recipe),
        ),
    ]:
        with pytest.raises(UnencodableTextError, match=r"^query: "):
            await model.rerank(RerankRequest(query=CHINESE, documents=["the river"]))
        result = await model.rerank(RerankRequest(query="the river 👍", documents=[CHINESE, "👍", "the river"]))
        assert len(result.scores) == 3


async def test_embedder_matches_transformers_on_unencodable_text(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "bert", hf.AutoModel)
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    texts = ["the river", "👍", CHINESE]
    result = await model.embed(EmbedRequest(texts=texts))
    np.testing.assert_allclose(result.vectors, oracles.compute_mean_vectors(path, texts), atol=1e-4)
