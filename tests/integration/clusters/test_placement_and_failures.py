"""One cluster with a fake GPU, on which some models load and some cannot."""

import pytest
import torch

from tests.support import checkpoints, model_sets, oracles
from tests.support.checkpoints import make_text
from tests.support.cluster import Cluster, wait_until

pytestmark = pytest.mark.slow

PROMPTS = [make_text(12, seed) for seed in range(150)]


def build_item(prompt):
    return {"messages": [{"role": "user", "content": prompt}]}


@pytest.fixture(scope="module")
def base_model_path(tmp_path_factory):
    return checkpoints.build_checkpoint(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, base_model_path):
    cluster_directory = tmp_path_factory.mktemp("cluster")
    certa = checkpoints.build_certa_directory(
        cluster_directory / "certa", base_model_path, tau_yes=2.0, tau_no=2.5, answers=("yes", "no")
    )
    models = model_sets.build_tiny_config(cluster_directory, "embedder")["models"]
    models["embedder"]["gpu"] = 0.15
    models |= {
        "verifier": {"kind": "verifier", "certa": certa, "stand_in": {"gpu": 0.25}, "reference": {"gpu": 0.5}},
        "orphan": {"kind": "verifier", "certa": certa, "reference": {"model": "./absent"}},
        "unknown": {"kind": "reranker", "model": "nobody/nothing", "aliases": ["mine"]},
    }
    with Cluster(
        cluster_directory, {"models": models}, gpus=1, env={"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "99"}
    ) as cluster:
        yield cluster.wait_until_ready()


def test_gpu_fractions_are_reserved(cluster):
    details = "serve.context._get_global_client().get_serve_details()['applications']['appellate']['deployments']"
    fractions_expression = (
        f"{{name: d['deployment_config']['ray_actor_options'].get('num_gpus') for name, d in {details}.items()}}"
    )
    free_gpus, requested_fractions = cluster.call_handle("ray.available_resources()['GPU']", fractions_expression)
    expected = {"embedder": 0.15, "verifier": 0.25, "verifier-reference": 0.5}
    assert {name: fraction for name, fraction in requested_fractions.items() if fraction} == expected
    assert free_gpus == pytest.approx(1 - sum(expected.values()))
    assert all(cluster.get_health()[name]["state"] == "ready" for name in expected)


def test_health_and_console_report_failure_reason(cluster):
    response = cluster.http.get("/health")
    assert response.status_code == 503
    assert "Traceback" not in response.text
    for name, reason in [("orphan-reference", "absent does not exist"), ("unknown", "nobody/nothing is not on disk")]:
        assert reason in response.json()["models"][name]["reason"]
        wait_until(lambda reason=reason: reason in cluster.log.read_text(), 10)
    rerank_response = cluster.http.post("/models/unknown", json={"query": "a", "passages": ["b"]})
    assert rerank_response.status_code == 503
    assert "nobody/nothing" in rerank_response.text
    assert cluster.http.get("/models/embedder/health").status_code == 200
    assert cluster.post("/models/embedder", {"inputs": "the others serve"})


def test_published_thresholds_decide_escalation(cluster, base_model_path):
    items = [build_item(prompt) for prompt in PROMPTS]
    results = cluster.post("/v1/verify", {"task": "published", "items": items})["results"]
    model, tokenizer = oracles.load_language_model(base_model_path, torch.bfloat16)
    for prompt, result in zip(PROMPTS, results, strict=True):
        rendered = tokenizer.apply_chat_template(
            build_item(prompt)["messages"], tokenize=False, add_generation_prompt=True
        )
        threshold = {"YES": 2.0, "NO": 2.5}[result["quantized_decision"]]
        assert (result["threshold"], result["escalate"]) == (threshold, result["margin"] < threshold)
        if not result["escalate"]:
            assert (result["served_by"], result["decision"]) == ("quantized", result["quantized_decision"])
            continue
        margin = oracles.compute_signed_margin(model, tokenizer, rendered)
        if abs(margin) > 0.3:
            assert (result["served_by"], result["decision"]) == ("reference", "YES" if margin > 0 else "NO")
    assert {result["served_by"] for result in results} == {"quantized", "reference"}
    assert any(result["decision"] != result["quantized_decision"] for result in results)


def test_published_thresholds_do_not_serve_inputs(cluster):
    body = {"task": "published", "alpha": 0.1, "inputs": PROMPTS[0]}
    assert cluster.post("/v1/verify", body)["reason"] == "no_certificate"


def test_unusable_gpu_falls_back_to_cpu(cluster):
    assert cluster.get_health()["embedder"]["device"] == "cpu"
    assert "runs on the CPU, although a GPU is reserved" in cluster.log.read_text()


def test_request_to_unavailable_model_is_counted(cluster):
    assert cluster.http.post("/v1/rerank", json={"model": "mine", "query": "a", "documents": ["b"]}).status_code == 503
    wait_until(lambda: cluster.read_metric("appellate_requests_total", model="unknown", status="503"), 15)


def test_alpha_is_compared_as_a_number(cluster):
    def get_alpha_and_reason(**options):
        result = cluster.post("/models/verifier", build_item(PROMPTS[0]) | options)
        return result["alpha"], result["reason"]

    assert get_alpha_and_reason(task="published", alpha=0.1) == (0.1, None)
    assert get_alpha_and_reason(task="published", alpha=0.5) == (0.1, None)
    assert get_alpha_and_reason(task="published", alpha=0.02) == (0.01, "below_threshold")
    assert get_alpha_and_reason(task="published", alpha=0.001) == (0.001, "no_certificate")
    assert get_alpha_and_reason(alpha=0.1) == (0.1, "no_certificate")


def test_escalation_returns_503_when_reference_is_down(cluster):
    response = cluster.http.post("/models/orphan", json={"inputs": PROMPTS[0]})
    assert response.status_code == 503
    assert "reference" in response.json()["error"]
    assert "decision" not in response.json()
