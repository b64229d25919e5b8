import pytest
import torch

from benchmarks import gpu
from benchmarks.support import baselines
from deployments.schemas.reranking import RerankResult

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, `make gpu` runs it at full size")


@pytest.fixture(autouse=True)
def skip_peak_measurements(monkeypatch):
    """Measuring the hardware's peak rates takes seconds, and no test reads them."""
    monkeypatch.setattr(gpu, "measure_peak_flops", lambda *_: 1)
    monkeypatch.setattr(gpu, "measure_memory_bandwidth", lambda *_: 1)


def test_benchmark_runners_do_equal_work(monkeypatch):
    item_counts = {}

    def record_item_counts(label, unit, runners, *_, **__):
        item_counts[label.split(" (")[0]] = [runner(1) for runner in runners.values()]

    monkeypatch.setattr(gpu, "compare_throughput", record_item_counts)
    gpu.run_parts(gpu.PARTS)
    assert item_counts == {
        "LLM rerank": [2] * 3,
        "Decode, 1 stream": [2] * 3,
        "Decode, 64 streams": [4] * 2,
        "Beliefs, 8 passes a chunk": [60 * 16, 60 * 16, 60],
        "Verify, float32, batched": [2] * 3,
        "Verify, float32, one prompt": [1] * 3,
        "Verify, NF4, batched": [2] * 3,
        "Verify, NF4, one prompt": [1] * 3,
        "Embed": [2] * 4,
        "Embed a question": [1] * 3,
        "Rerank": [2] * 4,
    }


def test_benchmark_rejects_wrong_scores(monkeypatch):
    monkeypatch.setattr(RerankResult, "scores", property(lambda self: [0.0] * len(self.logits)))
    with pytest.raises(AssertionError, match="options"):
        gpu.run_parts(["llm_rerank"])


def test_benchmark_rejects_wrong_margins(monkeypatch):
    monkeypatch.setattr(baselines.LanguageModel, "compute_margins", lambda _, prompts: [9.0] * len(prompts))
    with pytest.raises(AssertionError, match="options"):
        gpu.run_parts(["verifier"])
