"""Run embedders, rerankers and classifiers in the test's process."""

import transformers as hf

from deployments.config.files import PACKAGE_ROOT, read_yaml
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.reranking import RerankRequest

QUERY = "the capital of France"
RECIPES = read_yaml(PACKAGE_ROOT / "configs" / "recipes.yaml")


async def embed_texts(model, texts, **options):
    return (await model.embed(EmbedRequest(texts=texts, **options))).vectors


async def rerank_documents(model, documents, query=QUERY, **options):
    return await model.rerank(RerankRequest(query=query, documents=documents, **options))


def compute_pipeline_scores(path, inputs):
    """Return the score of each label, for each text or text pair, from transformers' classification pipeline."""
    pipeline = hf.pipeline("text-classification", path, device="cpu")
    scores = []
    for item in inputs:
        pipeline_input = {"text": item[0], "text_pair": item[1]} if isinstance(item, list) else item
        [predictions] = pipeline([pipeline_input], top_k=None, truncation=True)
        scores.append({prediction["label"]: prediction["score"] for prediction in predictions})
    return scores
