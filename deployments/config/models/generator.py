"""The config of `kind: generator`."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from deployments.common.errors import UnsupportedCheckpointError
from deployments.config.base import CheckpointConfig, ModelConfig, Section
from deployments.config.files import Raw, read_prompt_file, resolve_local_path
from deployments.config.suitability import DECODERS, require_generation_head


class FewShotExample(Section):
    history: str
    beliefs: str


class GuidedPrompt(Section):
    """A few-shot prompt for a model that was not fine-tuned to generate beliefs."""

    instruction: str
    examples: list[FewShotExample]

    def build_messages(self, history: str) -> list[dict[str, str]]:
        """Return the chat messages: the instruction, each few-shot example, and then `history`."""
        messages = [{"role": "system", "content": self.instruction}]
        for example in self.examples:
            messages.append({"role": "user", "content": example.history})
            messages.append({"role": "assistant", "content": example.beliefs})
        messages.append({"role": "user", "content": history})
        return messages


class GeneratorConfig(CheckpointConfig, ModelConfig):
    kind: Literal["generator"] = "generator"
    varlen_attention: Literal[False] = False  # a prefill step holds few prompts, so it would gain nothing
    instruction: str
    guided: GuidedPrompt | None = None
    dropout: float = Field(0.1, ge=0, lt=1)
    constrain_beliefs: bool = False
    quantization: Literal["nf4", "w8a8", "none"] = "none"
    prefix_cache: bool = True
    speculation: bool = True
    kv_cache_mb: PositiveFloat = 1024
    max_streams: PositiveInt = 64

    @classmethod
    def resolve_files(cls, raw: Raw, config_directory: Path) -> Raw:
        """Return `raw` with a local model path made absolute, and default prompts from beliefs.yaml.

        The few-shot prompt `guided` applies only with `constrain_beliefs`, no custom `instruction`, and a model other
        than the fine-tuned checkpoint.
        """
        prompts = read_prompt_file("beliefs.yaml", config_directory)
        needs_examples = raw.get("constrain_beliefs") and raw.get("model") != prompts.get("checkpoint")
        guided = prompts.get("guided") if needs_examples and "instruction" not in raw else None
        return {"instruction": prompts["instruction"], "guided": guided, **resolve_local_path(raw, config_directory)}

    def validate_checkpoint(self, hf_config: Raw) -> None:
        model_type = hf_config.get("model_type")
        if model_type not in DECODERS:
            raise UnsupportedCheckpointError(f"the generator supports {', '.join(sorted(DECODERS))}, not {model_type}")
        require_generation_head(hf_config)
