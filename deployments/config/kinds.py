"""The registry of model kinds. docs/extending.md shows how to add one."""

from typing import NamedTuple

from deployments.config.base import ModelConfig
from deployments.config.models.classifier import ClassifierConfig
from deployments.config.models.embedder import EmbedderConfig, SparseEmbedderConfig
from deployments.config.models.generator import GeneratorConfig
from deployments.config.models.reranker import LlmRerankerConfig, RerankerConfig, StagedConfig
from deployments.config.models.verifier import VerifierConfig


class Kind(NamedTuple):
    config: type[ModelConfig]
    deployment: str | None  # the import path of its Serve class; a string, so that reading a config imports no Ray


KINDS = {
    "embedder": Kind(EmbedderConfig, "deployments.embedder:Embedder"),
    "sparse-embedder": Kind(SparseEmbedderConfig, "deployments.sparse_embedder:SparseEmbedder"),
    "reranker": Kind(RerankerConfig, "deployments.reranker:Reranker"),
    "llm-reranker": Kind(LlmRerankerConfig, "deployments.reranker:LlmReranker"),
    "staged": Kind(StagedConfig, None),
    "generator": Kind(GeneratorConfig, "deployments.generator:Generator"),
    "verifier": Kind(VerifierConfig, "deployments.verifier:LabelScorerReplica"),
    "classifier": Kind(ClassifierConfig, "deployments.classifier:Classifier"),
}
