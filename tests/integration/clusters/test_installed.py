"""The wheel, outside the checkout, under Serve's default proxy."""

import subprocess
import sys
import sysconfig

import pytest
import yaml

from tests.support import model_sets
from tests.support.cluster import BIN, ROOT, Cluster


def create_virtual_environment(directory):
    """Create a virtual environment with Appellate's dependencies but not Appellate, and return its bin directory."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    next(directory.glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for program in ("ray", "serve"):
        script = directory / "bin" / program
        script.write_text((BIN / program).read_text().replace(str(BIN), str(directory / "bin")))
        script.chmod(0o755)
    return directory / "bin"


@pytest.mark.hub
def test_installed_wheel_serves_http_and_handle_clients(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    server_bin = create_virtual_environment(tmp_path / "installed")
    client_bin = create_virtual_environment(tmp_path / "caller")
    install_command = [server_bin / "python", "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed"]
    subprocess.run([*install_command, *tmp_path.glob("*.whl")], check=True, cwd=tmp_path)
    import_process = subprocess.run(
        [client_bin / "python", "-c", "import deployments"], cwd=tmp_path, capture_output=True
    )
    assert import_process.returncode != 0

    project_directory = tmp_path / "site"
    subprocess.run(
        [server_bin / "appellate", "init", project_directory, "--only", "generator,reranker"], check=True, cwd=tmp_path
    )
    config_file = project_directory / "configs" / "default.yaml"
    assert list(yaml.safe_load(config_file.read_text())["models"]) == ["embedder", "reranker", "generator"]
    config_file.write_text(config_file.read_text().replace("HuggingFaceTB/SmolLM2-360M-Instruct", model_sets.SMOL))
    with Cluster(project_directory, bin_directory=server_bin, use_haproxy=False) as cluster:
        [vector] = cluster.wait_until_ready().post("/models/embedder", {"inputs": "hi"})["embeddings"]
        scores = cluster.post("/models/reranker", {"query": "capital", "passages": ["a capital", "b"]})["scores"]
        chat_body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 5, "stream": True}
        stream_response = cluster.http.post("/v1/chat/completions", json=chat_body)
        assert stream_response.text.endswith("data: [DONE]\n\n")
        assert stream_response.headers["x-request-id"]
        assert cluster.http.post("/embed", content=b" " * (33 << 20)).status_code == 413
        vectors, ranking, error = cluster.call_handle(
            "handle.embed.remote(['hi']).result()",
            "handle.rerank.remote('capital', ['a capital', 'b']).result()",
            "handle.embed.remote([1, 2]).result()",
            python=client_bin / "python",
        )
    assert vectors[0] == pytest.approx(vector, abs=2e-5)
    assert len(vector) == 384
    assert [item["relevance_score"] for item in ranking] == pytest.approx(scores, abs=2e-5)
    assert error.startswith("ValueError")
    assert "texts" in error
