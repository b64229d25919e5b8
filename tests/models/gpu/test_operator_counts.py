"""On the GPU's code path, a full batch launches about as many operators as one sequence."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.reranker import LlmRerankerConfig
from deployments.engine.device import Device
from deployments.engine.layers import patch
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.reranking.llm import LlmRerankingModel
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.reranking import RerankRequest
from tests.support import checkpoints
from tests.support.checkpoints import make_text
from tests.support.models.emulation import OperatorCounter
from tests.support.models.encoders import RECIPES
from tests.support.models.generation import build_sequence, load_generator

NUM_LAYERS = 12
MAX_OPERATOR_RATIO = 1.3


@pytest.fixture
def device(device, monkeypatch):
    monkeypatch.setattr(patch, "supports_cpu_layers", lambda _: False)
    monkeypatch.setattr(Device, "batch_tokens", 8192)
    return replace(device, padded_attention=True)


def count_operators(function):
    with torch.inference_mode(), OperatorCounter() as counter:
        function()
    return counter.count


@pytest.mark.parametrize("architecture", ["gemma", "mistral", "qwen3"])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1, "dropout": True, "repetition_penalty": 1.2, "logprobs": 2}]
)
async def test_decode_step_with_64_sequences(load, tmp_path, architecture, sampling):
    path = checkpoints.build_checkpoint(tmp_path, architecture, num_hidden_layers=NUM_LAYERS)
    model = await load_generator(load, path, speculation=False)
    engine = model.worker
    engine.close()  # so that the steps run on this thread

    def count_step_operators(num_seqs):
        seqs = [build_sequence(model, [5 + n] * (3 + 3 * n), 99, seed=(n, 0), **sampling) for n in range(num_seqs)]
        engine._scheduler.add_request(seqs)
        while not all(seq.output_ids for seq in seqs):
            count_operators(engine._step)
        tokens_before = sum(map(len, seqs))
        operator_count = count_operators(engine._step)
        assert sum(map(len, seqs)) == tokens_before + num_seqs
        for seq in seqs:
            seq.finished = True
        return operator_count

    unbatched_count = count_step_operators(1)
    assert count_step_operators(64) <= MAX_OPERATOR_RATIO * unbatched_count


def count_forward_operators(model, sequences):
    return count_operators(lambda: model.worker._forward(sorted(sequences, key=len)))


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "modernbert", "deberta-v2"])
async def test_embedding_64_texts_of_different_lengths(load, tmp_path, architecture):
    path = checkpoints.build_checkpoint(tmp_path, architecture, hf.AutoModel, num_hidden_layers=NUM_LAYERS)
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    sequences = model._encode(EmbedRequest(texts=[make_text(5 + 3 * n) for n in range(64)])).sequences
    assert len(set(map(len, sequences))) == 64
    unbatched_count = count_forward_operators(model, sequences[:1])
    assert count_forward_operators(model, sequences) <= MAX_OPERATOR_RATIO * unbatched_count


@pytest.mark.parametrize(("architecture", "recipe"), [("qwen3", "qwen3-reranker"), ("t5", "yes-no")])
async def test_llm_reranking_50_documents(load, tmp_path, architecture, recipe):
    depth = {"num_layers" if architecture == "t5" else "num_hidden_layers": NUM_LAYERS}
    path = checkpoints.build_checkpoint(tmp_path, architecture, **depth)
    model = await load(LlmRerankingModel, LlmRerankerConfig(model=path, recipe=RECIPES[recipe]))
    requests = [
        RerankRequest(query=make_text(9), documents=[make_text(5 + 3 * n) for n in range(count)]) for count in (1, 50)
    ]
    unbatched_count, batched_count = (
        count_forward_operators(model, model._encode(request).sequences) for request in requests
    )
    assert batched_count <= MAX_OPERATOR_RATIO * unbatched_count
