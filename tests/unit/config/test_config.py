from collections import Counter

import httpx
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from ray.util.accelerators import accelerators

from deployments.common.errors import SetupError
from deployments.config import hub
from deployments.config.application import UnavailableModel
from deployments.config.base import CheckpointConfig
from deployments.config.files import PACKAGE_ROOT
from deployments.config.loader import load_config
from tests.support import checkpoints

EMBEDDER = "{kind: embedder, model: ./e}"
CONTEXT_GB = 0.5  # the CUDA context of each replica


def load_config_text(config_directory, text, only=()):
    (config_directory / "models.yaml").write_text(text)
    return load_config(config_directory / "models.yaml", only)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("{a: {kind: embedder, model: ./e, gpus: 1}}", "models.a: gpus: unknown"),
        ("{a: {kind: embedder, model: ./e, gpu: 1.5}}", "models.a: gpu: must be a fraction"),
        ("{a: {kind: embeder}}", "models.a.kind: must be one of embedder"),
        (f"{{a: {EMBEDDER}, a: {EMBEDDER}}}", "line 1: duplicate key 'a'"),
        (f"{{router: {EMBEDDER}}}", "models.router"),
        ("{a: {kind: llm-reranker, model: ./e}}", "recipe: none is known.*qwen3-reranker.*monot5"),
        (
            "{a: {kind: llm-reranker, model: ./e, recipe: {body: '{document} {query}', positive: a}}}",
            "at the end of body",
        ),
        (f"{{a: {EMBEDDER}, b: {{kind: staged, shortlist: a, rerank: a}}}}", "models.b.rerank"),
        ("{a: {kind: verifier, certa: ./rtn}}", "RTN evaluation variant"),
        ("{a: {kind: verifier, certa: ./nf4, default_task: other}}", "default_task.*published"),
        ("{a: {kind: verifier, certa: ./nf4, tasks: {t: {template: '{a} {b'}}}}", "tasks.t.template"),
        ("{a: {kind: verifier, certa: ./nf4, tasks: {t: {certificate: absent.json}}}}", "absent.json"),
        ("{}", "at least one"),
    ],
)
def test_config_error_names_file_key_and_reason(tmp_path, models, message):
    checkpoints.build_certa_directory(tmp_path / "rtn", "/base", quantizer="rtn")
    checkpoints.build_certa_directory(tmp_path / "nf4", "/base")
    with pytest.raises(SetupError, match=f"models.yaml: .*{message}"):
        load_config_text(tmp_path, f"models: {models}")


@pytest.mark.parametrize(("bits", "quantization"), [(4, "nf4"), (8, "int8")])
@pytest.mark.parametrize("has_weights", [False, True])
def test_certa_directory_configures_verifier(tmp_path, bits, quantization, has_weights):
    certa_directory = checkpoints.build_certa_directory(tmp_path / "certa", "/base", bits=bits, default_alpha=0.1)
    if has_weights:
        checkpoints.write_json(tmp_path / "certa" / "config.json", {})
    model = load_config_text(tmp_path, "models: {v: {kind: verifier, certa: certa, reference: {gpu: 2}}}").models["v"]
    assert (model.stand_in.model, model.stand_in.quantization) == (
        certa_directory if has_weights else "/base",
        quantization,
    )
    assert (model.reference.model, model.reference.dtype, model.reference.gpu) == ("/base", "bfloat16", 2)
    assert (model.default_alpha, model.default_task, list(model.tasks)) == (0.1, None, ["published"])


@pytest.mark.hub
def test_default_config_is_pinned_and_fits_one_gpu():
    config = load_config(PACKAGE_ROOT / "configs" / "default.yaml")
    checkpoint_configs = config.get_checkpoints().values()
    max_gpu_fraction = 1 - len(checkpoint_configs) * CONTEXT_GB / 16
    assert sum(checkpoint.gpu for checkpoint in checkpoint_configs) <= max_gpu_fraction + 1e-9
    assert {len(checkpoint.revision) for checkpoint in checkpoint_configs} == {40}
    filtered_config = load_config(PACKAGE_ROOT / "configs" / "default.yaml", ["staged-reranker"])
    assert list(filtered_config.models) == ["reranker", "llm-reranker", "staged-reranker"]


def test_production_config_requires_keys_and_fits_its_gpus(tmp_path, monkeypatch):
    path = PACKAGE_ROOT / "configs" / "production.yaml"
    monkeypatch.delenv("APPELLATE_API_KEY", raising=False)
    with pytest.raises(SetupError, match="APPELLATE_API_KEY"):
        load_config(path)
    monkeypatch.setenv("APPELLATE_API_KEY", "s3cret")
    for admin_key, message in [("", "set APPELLATE_ADMIN_KEY"), ("s3cret", "must differ")]:
        monkeypatch.setenv("APPELLATE_ADMIN_KEY", admin_key)
        with pytest.raises(SetupError, match=message):
            load_config(path)
    monkeypatch.setenv("APPELLATE_ADMIN_KEY", "adm1n")
    monkeypatch.setattr(CheckpointConfig, "validate_model_directory", lambda *_: None)
    checkpoints.build_certa_directory(tmp_path, "meta-llama/Meta-Llama-3-8B-Instruct")
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: tmp_path)
    config = load_config(path)
    memory_gb = {accelerators.NVIDIA_L4: 24, accelerators.NVIDIA_L40S: 48}
    gpu_fractions = Counter()
    for checkpoint in config.get_checkpoints().values():
        accelerator_type = checkpoint.accelerator_type
        gpu_fractions[accelerator_type] += checkpoint.gpu + CONTEXT_GB / memory_gb[accelerator_type]
    assert gpu_fractions.keys() == memory_gb.keys()
    assert all(0.95 < fraction <= 1 for fraction in gpu_fractions.values())
    assert config.models["verifier"].certa == "lazem/Llama-3-8B-CERTA-NF4"
    assert config.models["llm-reranker"].recipe.max_length == 8192 and "s3cret" not in repr(config)


def test_gated_model_is_marked_unavailable(tmp_path, monkeypatch):
    def raise_gated_error(*_, **__):
        raise hub.GatedRepoError("403", response=httpx.Response(403, request=httpx.Request("GET", "http://hub")))

    monkeypatch.setattr(hub, "snapshot_download", raise_gated_error)
    generator = "{kind: generator, model: google/gemma-2b-it, aliases: [gpt]}"
    models = load_config_text(tmp_path, f"models: {{a: {EMBEDDER}, b: {generator}}}").models
    assert isinstance(models["b"], UnavailableModel)
    assert models["b"].aliases == ["gpt", "google/gemma-2b-it"]
    assert "HF_TOKEN" in models["b"].reason
    assert models["a"].model == str(tmp_path / "e")


def test_kuberay_manifest_has_valid_serve_config():
    *_, service = yaml.safe_load_all((PACKAGE_ROOT / "configs" / "cluster" / "rayservice.yaml").read_text())
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"])).applications
    assert application.name == "appellate"
    assert (PACKAGE_ROOT / application.args["config"].removeprefix("/app/")).exists()
