"""One service for all the tests here: the default config with the smallest real models, behind an API key."""

import openai
import pytest
import transformers as hf

from deployments.schemas.verification.certificate import read_certificate
from tests.support import checkpoints, model_sets
from tests.support.cluster import Cluster


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    service_directory = tmp_path_factory.mktemp("service")
    config = model_sets.build_small_real_config()
    models = config["models"]
    models["reranker"]["aliases"] = ["rerank-v3.5"]
    models["by-vector"] = {"kind": "staged", "shortlist": "embedder", "rerank": "reranker", "depth": 2}
    models["classifier"] = {"kind": "classifier", "model": model_sets.CLASSIFIER}
    models["nli"] = models.pop("nli")  # move it last, since the first classifier is the default
    models["sparse"] = {
        "kind": "sparse-embedder",
        "model": checkpoints.build_checkpoint(service_directory / "sparse", "bert", hf.AutoModelForMaskedLM),
    }
    config["cors_origins"] = ["https://App.example.org/"]
    thresholds = checkpoints.build_published_thresholds(model_sets.FLAN, tau_yes=0.3, tau_no=0.3, answers=("yes", "no"))
    checkpoints.write_json(service_directory / "chosen.json", thresholds)
    models["verifier"]["tasks"]["chosen"] = {"certificate": "chosen.json"}
    models["verifier"]["accept_unfingerprinted"] = [read_certificate(service_directory / "chosen.json").id]
    with Cluster(service_directory, config, key="s3cret") as cluster:
        yield cluster.wait_until_ready()


@pytest.fixture
def client(service):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key=service.key, max_retries=0)


@pytest.fixture(autouse=True)
def check_service_after_test(service):
    yield
    assert len(service.post("/embed", {"inputs": "ok"})[0]) == 384
