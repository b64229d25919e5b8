"""Time random weights at production shapes against each baseline on the same GPU. Needs no Ray and no downloads."""

import argparse
import asyncio
import gc
import random
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from benchmarks.support import baselines
from benchmarks.support.timing import compare_throughput, measure_memory_bandwidth, measure_peak_flops
from deployments.config.files import PACKAGE_ROOT, read_yaml
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.generator import GeneratorConfig
from deployments.config.models.reranker import LlmRerankerConfig, RerankerConfig
from deployments.config.models.verifier import LabelScorerConfig, VerifierConfig
from deployments.engine.device import Device
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.generation.model import GenerationModel
from deployments.models.label_scoring.model import LabelScoringModel
from deployments.models.reranking.cross_encoder import CrossEncoderModel
from deployments.models.reranking.llm import LlmRerankingModel
from deployments.schemas.beliefs import BeliefOptions
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.generation.chat import ChatRequest
from deployments.schemas.reranking import RerankRequest
from deployments.schemas.verification.messages import Prompt
from tests.support import checkpoints
from tests.support.checkpoints import make_text

SHAPE_KEYS = [
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "vocab_size",
    "num_key_value_heads",
    "head_dim",
]
SHAPES = {
    "bert": (24, 1024, 4096, 16, 30522),  # BERT-large
    "qwen3": (28, 1024, 3072, 16, 151669, 8, 128),  # Qwen3-0.6B
    "gemma": (18, 2048, 16384, 8, 256000, 1, 256),  # Gemma-2B
    "llama": (32, 4096, 14336, 32, 128256, 8, 128),  # Llama-3-8B
}
PARTS = ["llm_rerank", "generation", "verifier", "encoders"]  # only encoders needs sentence-transformers


class Suite:
    """One `time_*` method for each of `PARTS`. Without a GPU, shapes and counts are tiny so that a test can run it."""

    def __init__(self, model_directory: Path, stack: ExitStack) -> None:
        self.model_directory = model_directory
        self.stack = stack
        self.device = Device.claim(threads=2, gpus=int(torch.cuda.is_available()))
        self.dtype = self.device.get_generation_dtype()
        self.round_count = 5 if self.device.gpus else 1
        self.flops = measure_peak_flops(self.device.name, getattr(torch, self.dtype))

    def time_encoders(self) -> None:
        self._time_embedder()
        self._time_reranker()

    def _time_embedder(self) -> None:
        from sentence_transformers import SentenceTransformer

        path = self._build_checkpoint("bert", hf.AutoModel)
        models = self._load_models(EmbeddingModel, EmbedderConfig(model=path, dtype=self.dtype))
        peer = SentenceTransformer(path, device=self.device.name, model_kwargs={"dtype": self.dtype})
        batches = _make_batches(self._scale_count(1024))

        async def embed(model, texts):
            return (await model.embed(EmbedRequest(texts=texts))).vectors

        self._check_outputs(models, embed, batches[0][:8], peer.encode(batches[0][:8], normalize_embeddings=True))
        runners = _make_model_runners(models, embed, batches)
        for batch_size in (32, 128):
            runners[f"sentence-transformers by {batch_size}"] = _make_baseline_runner(
                partial(peer.encode, batch_size=batch_size), batches
            )
        peak_rate = self._compute_peak_rate(peer, _get_mean_word_count(batches[1]) + 2)
        compare_throughput("Embed", "texts/s", runners, peak_rate, self.round_count)

        questions = [[make_text(10, seed)] for seed in range(10 * self.round_count + 1)]
        runners = _make_model_runners(models, embed, questions)
        runners["sentence-transformers"] = _make_baseline_runner(peer.encode, questions)
        compare_throughput("Embed a question", "texts/s", runners, round_count=10 * self.round_count)

    def _time_reranker(self) -> None:
        from sentence_transformers import CrossEncoder

        path = self._build_checkpoint("bert", hf.AutoModelForSequenceClassification, num_labels=1)
        models = self._load_models(CrossEncoderModel, RerankerConfig(model=path, dtype=self.dtype))
        peer = CrossEncoder(path, device=self.device.name, model_kwargs={"dtype": self.dtype})
        batches = _make_batches(self._scale_count(1024))
        query = make_text(12)
        pairs = [[(query, document) for document in batch] for batch in batches]

        self._check_outputs(models, partial(_rerank, query), batches[0][:8], peer.predict(pairs[0][:8]))
        runners = _make_model_runners(models, partial(_rerank, query), batches)
        for batch_size in (32, 128):
            runners[f"sentence-transformers by {batch_size}"] = _make_baseline_runner(
                partial(peer.predict, batch_size=batch_size), pairs
            )
        peak_rate = self._compute_peak_rate(peer, _get_mean_word_count(batches[1]) + 15)
        compare_throughput("Rerank", "texts/s", runners, peak_rate, self.round_count)

    def time_llm_rerank(self) -> None:
        path = self._build_checkpoint("qwen3")
        recipe = read_yaml(PACKAGE_ROOT / "configs" / "recipes.yaml")["qwen3-reranker"]
        # The test tokenizer would split the real wording into letters, so use texts with the real token counts.
        recipe |= {"system": make_text(30), "instruction": make_text(13)}
        models = self._load_models(LlmRerankingModel, LlmRerankerConfig(model=path, dtype=self.dtype, recipe=recipe))
        baseline = baselines.LanguageModel(path, self.device.name, self.dtype)
        batches = _make_batches(self._scale_count(100))
        query = make_text(12)
        template = "".join([*recipe["prefix"], recipe["body"], *recipe["suffix"]])
        prompts = [[template.format(query=query, document=item, **recipe) for item in batch] for batch in batches]

        self._check_outputs(
            models, partial(_rerank, query), batches[0][:8], baseline.compute_yes_probabilities(prompts[0][:8])
        )
        runners = _make_model_runners(models, partial(_rerank, query), batches)
        runners["recipe"] = _make_baseline_runner(baseline.compute_yes_probabilities, prompts)
        peak_rate = self._compute_peak_rate(baseline.model, baseline.get_mean_token_count(prompts[1]))
        compare_throughput("LLM rerank", "documents/s", runners, peak_rate, self.round_count)

    def time_generation(self) -> None:
        path = self._build_checkpoint("gemma", max_position_embeddings=8192)
        instruction = make_text(300)
        # Random weights repeat their output, so speculation would accept nearly every draft token.
        config = GeneratorConfig(
            model=path, instruction=instruction, speculation=False, max_streams=128, kv_cache_mb=self._scale_count(4096)
        )
        models = self._load_models(GenerationModel, config)
        baseline = baselines.LanguageModel(path, self.device.name, self.dtype)
        token_count = self._scale_count(200)

        async def count_tokens(model, prompts):
            options = {"max_tokens": token_count, "temperature": 0, "ignore_eos": True}
            requests = [
                ChatRequest.parse_request({"messages": [{"role": "user", "content": prompt}], **options})
                for prompt in prompts
            ]
            replies = await asyncio.gather(*map(model.complete, requests))
            return sum(outputs[0].completion_tokens for outputs in replies)

        prompts = [[make_text(30, seed)] for seed in range(self.round_count + 1)]
        runners = _make_model_runners(models, count_tokens, prompts, count=int)
        runners["generate"] = lambda index: baseline.generate(
            prompts[index][0], token_count, min_new_tokens=token_count
        )
        weight_bytes = sum(weight.nbytes for weight in baseline.model.parameters())
        peak_rate = measure_memory_bandwidth(self.device.name) / weight_bytes
        compare_throughput("Decode, 1 stream", "tokens/s", runners, peak_rate, min(self.round_count, 3))

        batches = _make_batches(self._scale_count(64))
        runners = _make_model_runners(models, count_tokens, batches, count=int)
        compare_throughput("Decode, 64 streams", "tokens/s", runners, round_count=min(self.round_count, 3))

        chunks = [make_text(300, seed + 1) for seed in range(self._scale_count(16))]
        options = BeliefOptions(mode="batch", mc_passes=8, max_new_tokens=self._scale_count(400))
        runners = _make_model_runners(
            models,
            lambda model, batch: model.generate_beliefs(batch, options),
            [chunks] * 2,
            lambda texts: 60 * np.size(texts),
        )
        # The original handler runs its passes sequentially, so one pass gives its rate.
        prompt = f"{instruction}\n\n{chunks[0]}"
        runners["handler"] = lambda _: 60 * baseline.run_mc_passes(prompt, 1, options.max_new_tokens, dropout_rate=0.1)
        compare_throughput("Beliefs, 8 passes a chunk", "passes/min", runners, round_count=1)

    def time_verifier(self) -> None:
        path = self._build_checkpoint("llama", max_position_embeddings=8192)
        for quantization in ("none", "nf4"):
            self._time_label_scorer(LabelScorerConfig(model=path, dtype=self.dtype, quantization=quantization))
            self.stack.close()
            gc.collect()

    def _time_label_scorer(self, config: LabelScorerConfig) -> None:
        verifier = VerifierConfig(reference=LabelScorerConfig(model=config.model))
        models = self._load_models(LabelScoringModel, config, verifier)
        baseline = baselines.LanguageModel(config.model, self.device.name, self.dtype, nf4=config.quantization == "nf4")
        generator = random.Random(0)
        batches = [
            [make_text(generator.randint(250, 550), seed) for seed in range(self._scale_count(40))]
            for _ in range(self.round_count + 1)
        ]

        async def compute_margins(model, texts, batched):
            # `score_prompts` reruns margins near zero unbatched, at a rate that is arbitrary for random weights.
            predictions, _ = await model._predict_labels([Prompt(inputs=item) for item in texts], None, not batched)
            return np.array([item.margin if item.decision == "YES" else -item.margin for item in predictions])

        label = f"Verify, {'NF4' if config.quantization == 'nf4' else self.dtype}"
        expected = baseline.compute_margins(batches[0])
        for name, model in models.items():
            unbatched = asyncio.run(compute_margins(model, batches[0], batched=False))
            batched = asyncio.run(compute_margins(model, batches[0], batched=True))
            print(
                f"{label}, {name}: the largest margin difference is {np.abs(unbatched - expected).max():.3f} from "
                f"transformers, and {np.abs(batched - unbatched).max():.3f} between batched and unbatched"
            )
            np.testing.assert_allclose(unbatched, expected, atol=0.5 if self.device.gpus else 1e-3, err_msg=name)

        token_count = baseline.get_mean_token_count(batches[1])
        runners = _make_model_runners(models, partial(compute_margins, batched=True), batches)
        runners["transformers"] = _make_baseline_runner(baseline.compute_margins, batches)
        peak_rate = self._compute_peak_rate(baseline.model, token_count) if config.quantization == "none" else None
        compare_throughput(
            f"{label}, batched ({token_count:.0f} tokens)", "prompts/s", runners, peak_rate, min(self.round_count, 3)
        )

        prompts = [[make_text(400, seed)] for seed in range(4 * self.round_count + 1)]
        runners = _make_model_runners(models, partial(compute_margins, batched=False), prompts)
        runners["transformers"] = _make_baseline_runner(baseline.compute_margins, prompts)
        compare_throughput(f"{label}, one prompt", "prompts/s", runners, round_count=4 * self.round_count)

    def _scale_count(self, gpu_count: int) -> int:
        """Return `gpu_count` on a GPU, and 2 on a CPU."""
        return gpu_count if self.device.gpus else 2

    def _build_checkpoint(self, architecture: str, auto_class=None, **options) -> str:
        if self.device.gpus:
            options |= dict(zip(SHAPE_KEYS, SHAPES[architecture], strict=False))
        options |= {"initializer_range": 0.02, "dtype": self.dtype, "tie_word_embeddings": architecture != "llama"}
        with torch.device(self.device.name):
            return checkpoints.build_checkpoint(
                tempfile.mkdtemp(dir=self.model_directory), architecture, auto_class, **options
            )

    def _load_models(self, model_class, config, *args) -> dict:
        """Return the model with every GPU option that applies to `config`, and with none."""
        on_gpu = bool(self.device.gpus)
        is_quantized = getattr(config, "quantization", "none") != "none"
        with_options = replace(self.device, cuda_graphs=on_gpu and not is_quantized, varlen_attention=on_gpu)
        models = {}
        for name, device in {"options": with_options, "defaults": self.device}.items():
            models[name] = model_class(config, device, *args)
            self.stack.enter_context(closing(models[name].worker))
        return models

    def _check_outputs(self, models: dict, call, inputs: list[str], expected) -> None:
        """Raise `AssertionError` unless `call(model, inputs)` is close to `expected` for each model."""
        tolerance = 0.05 if self.device.gpus else 1e-4
        for name, model in models.items():
            np.testing.assert_allclose(asyncio.run(call(model, inputs)), expected, atol=tolerance, err_msg=name)

    def _compute_peak_rate(self, network, token_count: float) -> float:
        """Return inputs per second if the layers' matrix products ran at peak FLOP/s, and nothing else took time."""
        weight_count = sum(
            weight.numel() for name, weight in network.named_parameters() if ".layer" in name and weight.dim() == 2
        )
        return self.flops / (2 * weight_count * token_count)


def _make_batches(batch_size: int) -> list[list[str]]:
    """Return one batch of mixed-length texts for each round."""
    generator = random.Random(0)
    lengths = [[min(int(generator.lognormvariate(4.4, 0.7)) + 1, 230) for _ in range(batch_size)] for _ in range(6)]
    return [[make_text(word_count, seed) for seed, word_count in enumerate(batch)] for batch in lengths]


def _get_mean_word_count(texts: list[str]) -> float:
    return sum(len(item.split()) for item in texts) / len(texts)


def _make_baseline_runner(call, batches: list):
    """Return a function that applies `call` to one round's batch and returns the length of its result."""
    return lambda index: len(call(batches[index]))


def _make_model_runners(models: dict, call, batches: list, count=len) -> dict:
    """Return, for each model, a function that runs one round's batch and returns the `count` of its result."""
    return {
        name: lambda index, model=model: count(asyncio.run(call(model, batches[index])))
        for name, model in models.items()
    }


async def _rerank(query: str, model, documents: list[str]) -> list[float]:
    return (await model.rerank(RerankRequest(query=query, documents=documents))).scores


def run_parts(parts: list[str]) -> None:
    for part in parts:
        with tempfile.TemporaryDirectory() as model_directory, ExitStack() as stack:
            getattr(Suite(Path(model_directory), stack), f"time_{part}")()
        gc.collect()  # frees this part's GPU memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parts = parser.parse_args().only
    if not torch.cuda.is_available():
        print("No GPU, so nothing was measured.")
        return
    print(
        f"{torch.cuda.get_device_name()}. Each first figure is with cuda_graphs and varlen_attention, where they apply."
    )
    run_parts(parts)


if __name__ == "__main__":
    main()
