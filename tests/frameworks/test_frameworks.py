"""Start the default embedder, reranker and generator, and run check_frameworks.py against them."""

import os
import subprocess
from pathlib import Path

import pytest

from deployments.config.files import PACKAGE_ROOT, read_yaml
from tests.support.cluster import Cluster


@pytest.mark.clients
def test_frameworks_work_with_default_models(tmp_path):
    models = read_yaml(PACKAGE_ROOT / "configs" / "default.yaml")["models"]
    config = {"models": {name: models[name] for name in ("embedder", "reranker", "generator")}}
    command = [
        os.environ["CLIENTS_PYTHON"],
        "-m",
        "pytest",
        "--noconftest",
        "--tb=short",
        Path(__file__).with_name("check_frameworks.py"),
    ]
    with Cluster(tmp_path, config, key="s3cret") as cluster:
        client_variables = {"APPELLATE_URL": cluster.wait_until_ready().url, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        process = subprocess.run(
            command, env=cluster.environment | client_variables, capture_output=True, text=True, timeout=600
        )
    assert process.returncode == 0, process.stdout[-9000:]
