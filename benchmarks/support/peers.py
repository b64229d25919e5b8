"""Start Infinity and llama.cpp on loopback, with the weights that Appellate serves."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import torch
from huggingface_hub import snapshot_download

from tests.support.cluster import find_free_port, wait_until
from tests.support.model_sets import EMBEDDER, RERANKER

# This runs in Infinity's environment, which has ONNX.
_ONNX_EXPORT_SCRIPT = """
import sys, torch, transformers as hf
model_directory, output_directory = sys.argv[1:]
model = hf.AutoModelForSequenceClassification.from_pretrained(model_directory, attn_implementation="eager")
tokenizer = hf.AutoTokenizer.from_pretrained(model_directory)
tokenizer.save_pretrained(output_directory)
model.config.save_pretrained(output_directory)
names = ["input_ids", "attention_mask", "token_type_ids"]
sample = tokenizer(["a b", "c"], padding=True, return_tensors="pt")
axes = {name: {0: "batch", 1: "tokens"} for name in names} | {"logits": {0: "batch"}}
options = {"input_names": names, "output_names": ["logits"], "dynamic_axes": axes, "opset_version": 14}
inputs = tuple(sample[name] for name in names)
torch.onnx.export(model, inputs, f"{output_directory}/model.onnx", dynamo=False, **options)
"""


@contextmanager
def _run_server(command: list, log_path: Path):
    """Run `command` on a free loopback port. Yield its URL once `/health` succeeds, and kill it on exit."""
    port = find_free_port()
    environment = os.environ | {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        log_path.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=log_path.parent) as process,
    ):
        try:
            url = f"http://127.0.0.1:{port}"
            wait_until(lambda: process.poll() is not None or httpx.get(f"{url}/health").is_success, 200)
            assert process.poll() is None, log_path.read_text()[-3000:]
            yield url
        finally:
            process.kill()


def _download_model(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def start_infinity(executable: Path, directory: Path):
    """Return a context manager that serves `torch`, `onnx`, `onnx-8bit`, `reranker-torch` and `reranker-onnx`."""
    onnx_directory = Path(snapshot_download("Xenova/all-MiniLM-L6-v2"))
    models = [("torch", "torch", _download_model(EMBEDDER)), ("reranker-torch", "torch", _download_model(RERANKER))]
    python = Path(shutil.which(executable) or executable).with_name("python")
    subprocess.run(
        [python, "-c", _ONNX_EXPORT_SCRIPT, _download_model(RERANKER), directory / "reranker"],
        check=True,
        capture_output=True,
    )
    models.append(("reranker-onnx", "optimum", directory / "reranker"))
    for name, file in [("onnx", "model.onnx"), ("onnx-8bit", "model_quantized.onnx")]:
        shutil.copytree(onnx_directory, directory / name, ignore=shutil.ignore_patterns("onnx"))
        shutil.copy(onnx_directory / "onnx" / file, directory / name)  # Infinity loads the 8-bit file if both exist
        models.append((name, "optimum", directory / name))
    command = [executable, "v2", "--device", "cpu", "--dtype", "float32", "--no-model-warmup", "--no-bettertransformer"]
    for name, engine, path in models:
        command += ["--model-id", path, "--served-model-name", name, "--engine", engine]
    return _run_server([*command, "--log-level", "warning"], directory / "infinity.log")


def require_native_build(log_text: str, cpu_capability: str) -> None:
    """Exit if llama.cpp's log shows a build without `cpu_capability`, which is 2 to 8 times slower."""
    if cpu_capability.startswith("AVX") and f"{cpu_capability} = 1" not in log_text:
        raise SystemExit(f"This llama-server was built without {cpu_capability}; build it with -DGGML_NATIVE=ON.")


@contextmanager
def start_llama_cpp(executable: Path, directory: Path, model: str, gguf_type: str, *options):
    """Convert `model` to GGUF with the script in llama.cpp's source tree, serve it, and yield the URL."""
    path = directory / f"{model.replace('/', '-')}-{gguf_type}.gguf"
    script = Path(shutil.which(executable) or executable).resolve().parents[2] / "convert_hf_to_gguf.py"
    convert_command = [
        sys.executable,
        script,
        _download_model(model),
        "--outfile",
        path,
        "--outtype",
        gguf_type.lower(),
    ]
    process = subprocess.run(list(map(str, convert_command)), capture_output=True, text=True)
    assert not process.returncode, process.stderr[-3000:]
    options = options or ("--parallel", 8, "--ctx-size", 16384)
    command = [executable, "--model", path, "--threads", os.cpu_count(), *options]
    with _run_server([*command, "--log-verbosity", 4], directory / "probe.log"):
        require_native_build((directory / "probe.log").read_text(), torch.backends.cpu.get_cpu_capability())
    with _run_server(command, path.with_suffix(".log")) as url:
        yield url
