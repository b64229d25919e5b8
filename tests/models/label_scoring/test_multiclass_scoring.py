"""Tasks with labels, compared with transformers' decoding constrained to the labels."""

import numpy as np
import pytest
import torch

from deployments.common.errors import BadRequestError
from deployments.schemas.verification.messages import Prompt
from deployments.schemas.verification.task import TaskDefinition
from tests.support import checkpoints, model_sets, oracles
from tests.support.checkpoints import make_text
from tests.support.models.label_scoring import load_scorer

LABELS = ["the river", "the river city", "the city north", "the city water", "the", "fever"]


def generate_label(network, tokenizer, prompt, labels):
    """Return the label that greedy `generate` produces when constrained to `labels`, and its probability."""
    label_ids = [[*tokenizer.encode(label, add_special_tokens=False), tokenizer.eos_token_id] for label in labels]
    input_ids = torch.tensor([tokenizer(prompt).input_ids], device=network.device)
    prompt_length = 1 if network.config.is_encoder_decoder else input_ids.shape[1]

    def get_allowed_tokens(_, sequence):
        prefix = sequence[prompt_length:].tolist()
        return [label[len(prefix)] for label in label_ids if label[: len(prefix)] == prefix]

    options = {"do_sample": False, "output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 30}
    output = network.generate(
        input_ids, prefix_allowed_tokens_fn=get_allowed_tokens, eos_token_id=tokenizer.eos_token_id, **options
    )
    probability = np.prod([float(scores.softmax(-1).max()) for scores in output.scores])
    return labels[label_ids.index(output.sequences[0, prompt_length:].tolist())], probability


async def assert_matches_generate(model, oracle, labels, texts):
    """Assert that the model's label and probability for each text match `generate_label`. Return the labels."""
    task = TaskDefinition(template="{A b} in", labels=labels)
    prompts = [Prompt(task="t", fields={"A b": text}) for text in texts]
    *predictions, yes_no_prediction = (
        await model.score_prompts([*prompts, Prompt(inputs="a")], {"t": task})
    ).predictions
    for text, prediction in zip(texts, predictions, strict=True):
        label, probability = generate_label(*oracle, "\n- ".join([f"{text} in\nOPTIONS:", *labels]), labels)
        assert prediction.decision == label
        assert sum(prediction.probabilities) == pytest.approx(1)
        assert prediction.probabilities[labels.index(label)] == pytest.approx(probability, abs=1e-4)
    assert yes_no_prediction.margin == pytest.approx(abs(oracles.compute_signed_margin(*oracle, "a")), abs=1e-4)
    return [prediction.decision for prediction in predictions]


@pytest.mark.parametrize(
    ("architecture", "quantization"),
    [("t5", "none"), ("t5", "nf4"), ("mt5", "none"), ("llama", "none"), ("gemma2", "none"), ("gpt2", "none")],
)
async def test_labels_with_shared_prefixes(load, tmp_path, architecture, quantization):
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    texts = [make_text(3 + 5 * seed, seed) for seed in range(8)]
    model = await load_scorer(load, path, quantization=quantization)
    oracle = oracles.load_language_model(path, quantization=None if quantization == "none" else quantization)
    for labels in (LABELS, LABELS[:4]):
        await assert_matches_generate(model, oracle, labels, texts)


@pytest.mark.hub
async def test_real_model_matches_generate(load):
    texts = ["I lost my card.", "My new card has not arrived.", "What is the exchange rate for euros?"]
    labels = ["card arrival", "card lost", "exchange rate", "exchange fee"]
    model = await load_scorer(load, model_sets.FLAN)
    oracle = oracles.load_language_model(model_sets.FLAN)
    assert len(set(await assert_matches_generate(model, oracle, labels, texts))) > 1


async def test_unencodable_label_is_refused(load, tmp_path):
    model = await load_scorer(load, checkpoints.build_checkpoint(tmp_path, "t5"))
    with pytest.raises(BadRequestError, match="cannot write '東京'"):
        await model.score_prompts([Prompt(task="t", inputs="a")], {"t": TaskDefinition(labels=["river", "東京"])})
