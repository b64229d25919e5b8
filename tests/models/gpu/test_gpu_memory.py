"""Recovery from an out-of-memory error."""

import weakref

import torch

from deployments.config.models.generator import GeneratorConfig
from deployments.models.generation.model import GenerationModel
from deployments.schemas.generation.completion import CompletionRequest
from tests.support import checkpoints


async def test_decode_retry_frees_tensors_of_failed_batch(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "llama")
    model = await load(GenerationModel, GeneratorConfig(model=path, instruction="", dtype="float32"))
    request = CompletionRequest(prompt=[[9, 8], [7, 6], [5, 9], [8, 7]], max_tokens=3, temperature=0)
    expected = [output.text for output in await model.complete(request)]
    failed_activations = []

    def simulate_memory_limit(_module, _inputs, output):
        """Simulate a GPU that holds two tokens' activations, counting those of failed passes that are still alive."""
        if len(output) > 2 or any(reference() is not None for reference in failed_activations):
            failed_activations.append(weakref.ref(output))
            raise torch.OutOfMemoryError

    model.network.embed_tokens.register_forward_hook(simulate_memory_limit)
    assert [output.text for output in await model.complete(request)] == expected
    assert failed_activations
