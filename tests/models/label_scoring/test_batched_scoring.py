"""In 16 and 8 bits, batching changes neither a decision nor whether its margin reaches the threshold."""

import platform
import random

import numpy as np
import pytest

from deployments.engine.layers import patch
from deployments.schemas.verification.messages import Prompt
from tests.support import checkpoints
from tests.support.checkpoints import make_text
from tests.support.models.label_scoring import load_scorer


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [("llama", {"dtype": "bfloat16"}), ("llama", {"quantization": "w7a8"}), ("t5", {"quantization": "w7a8"})],
)
async def test_decisions_are_batch_invariant(load, tmp_path, architecture, precision):
    texts = [f"{make_text(20)} {make_text(3 + seed % 40, seed)}" for seed in range(1000)]
    path = checkpoints.build_checkpoint(tmp_path, architecture)
    if architecture == "llama":
        checkpoints.balance_answers(path, texts[:50])
    model = await load_scorer(load, path, answers=("YES", "NO"), **precision)
    prompts = [Prompt(inputs=text) for text in texts]
    unbatched = [(await model.score_prompts([prompt])).predictions[0] for prompt in prompts]
    threshold = float(np.median([prediction.margin for prediction in unbatched])) + 1e-6

    forward_calls = []
    model.network.register_forward_pre_hook(lambda *_: forward_calls.append(1))
    order = random.Random(0).sample(range(1000), 1000)
    thresholds = [{"YES": threshold, "NO": threshold}] * 1000
    batched = await model.score_prompts([prompts[index] for index in order], None, thresholds)
    expected = [(unbatched[index].decision, unbatched[index].margin >= threshold) for index in order]
    assert [(prediction.decision, prediction.margin >= threshold) for prediction in batched.predictions] == expected
    assert len(forward_calls) < (100 if batched.exact else 900)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the integer layers are for x86-64 CPUs")
async def test_w7a8_fingerprint_is_independent_of_integer_kernels(load, tmp_path, monkeypatch):
    path = checkpoints.build_checkpoint(tmp_path, "t5")

    async def load_fingerprint(**options):
        return (await load_scorer(load, path, **options)).loaded.fingerprints[""]

    integer_fingerprint = await load_fingerprint(quantization="w7a8")
    monkeypatch.setattr(patch, "supports_cpu_layers", lambda _: False)
    fallback_fingerprint = await load_fingerprint(quantization="w7a8")
    float32_fingerprint = await load_fingerprint()
    assert integer_fingerprint.describe_change(fallback_fingerprint) is None
    kernel_error = np.abs(np.subtract(integer_fingerprint.probes, fallback_fingerprint.probes)).mean()
    quantization_error = np.abs(np.subtract(integer_fingerprint.probes, float32_fingerprint.probes)).mean()
    assert kernel_error < quantization_error / 2
