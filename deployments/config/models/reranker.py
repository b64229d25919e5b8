"""The configs of the three kinds of reranker."""

from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from deployments.common.errors import SetupError, UnsupportedCheckpointError
from deployments.config.base import CheckpointConfig, ModelConfig, Section, Template, parse_placeholders
from deployments.config.files import Raw, read_prompt_file, resolve_local_path
from deployments.config.suitability import require_classification_head, require_generation_head

RERANKERS = ("reranker", "llm-reranker", "staged")
_RECIPE_PLACEHOLDERS = {"query", "document", "instruction", "system"}


class RerankerConfig(CheckpointConfig, ModelConfig):
    kind: Literal["reranker"] = "reranker"
    quantization: Literal["w8a8", "none"] = "none"
    max_documents: PositiveInt | None = None

    def validate_checkpoint(self, hf_config: Raw) -> None:
        label_count = hf_config.get("num_labels") or len(hf_config.get("id2label") or ())
        if label_count > 2:
            raise UnsupportedCheckpointError(f"it has {label_count} labels; a reranker must have 1 or 2")
        require_classification_head(hf_config)


class Recipe(Section):
    """An LLM reranker's prompt. Each piece is tokenized separately."""

    source: str = ""
    models: list[str] = []
    prefix: list[Template] = []
    body: Template
    suffix: list[Template] = []
    wrap: bool = False
    system: str = ""
    instruction: str = ""
    positive: str | None = None
    negative: str | None = None
    query_likelihood: bool = False  # score by the query's log-likelihood instead of by answer tokens
    max_length: PositiveInt | None = None

    @property
    def placeholders(self) -> list[str]:
        """The placeholder names of all pieces, in order."""
        return [name for piece in [*self.prefix, self.body, *self.suffix] for name in parse_placeholders(piece)]

    @model_validator(mode="after")
    def _validate_placeholders(self) -> Self:
        if not self.body.endswith("{document}") or self.placeholders.count("document") != 1:
            raise ValueError("{document} must occur exactly once, at the end of body")
        if self.query_likelihood == (self.positive is not None):
            raise ValueError("set either positive or query_likelihood")
        has_query = "query" in self.placeholders
        if self.query_likelihood and (has_query or self.negative):
            raise ValueError("with query_likelihood the query is the scored output, so omit {query} and negative")
        if not (self.query_likelihood or has_query) or not set(self.placeholders) <= _RECIPE_PLACEHOLDERS:
            raise ValueError("a recipe needs {query}, and may also use {instruction} and {system}")
        return self


class LlmRerankerConfig(CheckpointConfig, ModelConfig):
    kind: Literal["llm-reranker"] = "llm-reranker"
    quantization: Literal["w8a8", "none"] = "none"
    recipe: Recipe
    max_documents: PositiveInt | None = None

    @classmethod
    def resolve_files(cls, raw: Raw, config_directory: Path) -> Raw:
        """Return `raw` with a local model path made absolute, and `recipe` read from recipes.yaml unless inline."""
        recipe = raw.get("recipe")
        if not isinstance(recipe, dict):
            recipes = read_prompt_file("recipes.yaml", config_directory)
            recipe = _find_recipe(recipes, str(recipe or ""), str(raw.get("model")))
        return {**resolve_local_path(raw, config_directory), "recipe": recipe}

    def validate_checkpoint(self, hf_config: Raw) -> None:
        require_generation_head(hf_config)


class StagedConfig(ModelConfig):
    """A two-stage reranker: `shortlist` scores all documents, and `rerank` rescores the top `depth`."""

    kind: Literal["staged"] = "staged"
    shortlist: str
    rerank: str
    depth: PositiveInt = 10


def _find_recipe(recipes: dict[str, Raw], recipe_name: str, model: str) -> Raw:
    """Return the prompt recipe `recipe_name`, or if that is empty, the first that lists `model`. Raise if none does."""
    if not recipe_name:
        for recipe in recipes.values():
            if model.lower() in map(str.lower, recipe.get("models", [])):
                return recipe
    if recipe_name not in recipes:
        cause = f"{recipe_name} is unknown" if recipe_name else f"none is known for {model}"
        raise SetupError(f"recipe: {cause}; define one, or name one of {', '.join(recipes)}")
    return recipes[recipe_name]
