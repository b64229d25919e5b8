"""Consistency of the shipped model configs and the KubeRay manifest."""

import re

import pytest
import yaml

from deployments.config.application import Limits
from deployments.config.files import PACKAGE_ROOT

CONFIG_DIRECTORY = PACKAGE_ROOT / "configs"
BENCHMARK_CANDIDATE_COUNT = 20  # documents per query in benchmarks/scifact.py


def load_manifests(kind):
    manifests = yaml.safe_load_all((CONFIG_DIRECTORY / "cluster" / "rayservice.yaml").read_text())
    return [manifest for manifest in manifests if manifest["kind"] == kind]


def test_old_cluster_outlives_request_deadline():
    [service] = load_manifests("RayService")
    config = yaml.safe_load((CONFIG_DIRECTORY / "production.yaml").read_text())
    assert service["spec"]["rayClusterDeletionDelaySeconds"] > Limits(**config.get("limits", {})).deadline_s


def test_every_pod_mounts_persistent_model_cache():
    cache_directory = re.search(r"HF_HOME=(\S+)", (CONFIG_DIRECTORY / "cluster" / "Dockerfile").read_text())[1]
    claims = {claim["metadata"]["name"]: claim["spec"] for claim in load_manifests("PersistentVolumeClaim")}
    [service] = load_manifests("RayService")
    cluster = service["spec"]["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        [container] = pod["containers"]
        [mount] = [mount for mount in container["volumeMounts"] if mount["mountPath"] == cache_directory]
        [volume] = [volume for volume in pod["volumes"] if volume["name"] == mount["name"]]
        assert claims[volume["persistentVolumeClaim"]["claimName"]]["accessModes"] == ["ReadWriteMany"]
        assert pod["securityContext"]["fsGroup"] == 1000  # makes the volume writable for the image's user


@pytest.mark.parametrize("file_name", ["default.yaml", "production.yaml"])
def test_staged_reranker_rescores_all_benchmark_candidates(file_name):
    """With a shorter shortlist, the default staged reranker was both worse and slower than its first stage."""
    models = yaml.safe_load((CONFIG_DIRECTORY / file_name).read_text())["models"]
    assert models["staged-reranker"]["rerank"] == "llm-reranker"
    assert models["staged-reranker"]["depth"] >= BENCHMARK_CANDIDATE_COUNT
