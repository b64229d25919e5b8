"""Checkpoints that the benchmarks derive from public models."""

from pathlib import Path

import torch
import transformers as hf


def build_sparse_checkpoint(directory: Path) -> str:
    """Save DistilBERT with lowered logits, so that its vectors are sparse. Return the path; use it only for timing."""
    model_id = "distilbert/distilbert-base-uncased"
    model = hf.AutoModelForMaskedLM.from_pretrained(model_id)
    with torch.no_grad():
        model.vocab_projector.bias -= 10
    model_directory = directory / "sparse"
    model.save_pretrained(model_directory)
    hf.AutoTokenizer.from_pretrained(model_id).save_pretrained(model_directory)
    return str(model_directory)
