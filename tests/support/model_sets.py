"""The configs that the tests serve."""

import transformers as hf
import yaml

from tests.support import checkpoints
from tests.support.cluster import ROOT

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLAN = "google/flan-t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_small_real_config():
    """Return the default config, with the smallest real model of each kind and no certificate."""
    config = yaml.safe_load((ROOT / "configs" / "default.yaml").read_text())
    models = config["models"]
    models["llm-reranker"]["model"] = FLAN
    models["generator"]["model"] = SMOL
    models["staged-reranker"]["depth"] = 5  # so that a few documents need both stages
    for role in ("stand_in", "reference"):
        models["verifier"][role] |= {"model": FLAN, "revision": None}
    models["verifier"]["stand_in"]["quantization"] = "nf4"  # so that transformers can be the oracle
    models["verifier"]["tasks"]["passage-question"].pop("certificate", None)
    return config


def build_tiny_config(model_directory, *names):
    """Return a config of the models `names` (by default, all), with tiny random checkpoints in `model_directory`."""
    llama = checkpoints.build_checkpoint(model_directory / "llama", "llama")
    models = {
        "embedder": {"model": checkpoints.build_checkpoint(model_directory / "bert", "bert", hf.AutoModel)},
        "reranker": {
            "model": checkpoints.build_checkpoint(
                model_directory / "ranker", "bert", hf.AutoModelForSequenceClassification
            )
        },
        "llm-reranker": {
            "model": checkpoints.build_checkpoint(model_directory / "qwen", "qwen3"),
            "recipe": "qwen3-reranker",
        },
        "generator": {"model": checkpoints.build_checkpoint(model_directory / "gemma", "gemma")},
        "verifier": {"stand_in": {"model": llama, "quantization": "nf4"}, "reference": {"model": llama}},
    }
    return {"models": {name: {"kind": name, **model} for name, model in models.items() if name in (names or models)}}
