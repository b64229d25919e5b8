"""Checkpoints with a LoRA adapter beside the base weights, compared with peft's unmerged forward pass."""

import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from deployments.common.errors import SetupError
from deployments.config import hub
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.generator import GeneratorConfig
from deployments.config.models.reranker import RerankerConfig
from deployments.models.embedding.dense import EmbeddingModel
from deployments.models.generation.model import GenerationModel
from deployments.models.reranking.cross_encoder import CrossEncoderModel
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.generation.chat import ChatRequest
from deployments.schemas.reranking import RerankRequest
from deployments.schemas.verification.fingerprint import ANY_TASK
from deployments.schemas.verification.messages import Prompt
from tests.support import checkpoints, oracles
from tests.support.models.label_scoring import load_scorer

peft = pytest.importorskip("peft")
TEXT = checkpoints.make_text(20)


def add_adapter(path, auto_class, seed=0, **options):
    """Save a random adapter beside the base weights. Return the unmerged model and the tokenizer."""
    base_model = auto_class.from_pretrained(path, attn_implementation="eager")
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    model = peft.get_peft_model(base_model, config).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(path, save_embedding_layers=False)
    return model, hf.AutoTokenizer.from_pretrained(path)


async def compute_margin(model):
    return (await model.score_prompts([Prompt(inputs=TEXT)])).signed_margins[0]


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {"use_dora": True}), ("t5", {}), ("llama", {"target_modules": ["q_proj", "lm_head"]})],
)
async def test_verifier_merges_adapter(load, tmp_path, architecture, options):
    path = checkpoints.build_checkpoint(tmp_path, architecture, tie_word_embeddings=True)
    base_model = await load_scorer(load, path)
    auto_class = hf.AutoModelForSeq2SeqLM if architecture == "t5" else hf.AutoModelForCausalLM
    expected = oracles.compute_signed_margin(*add_adapter(path, auto_class, **options), TEXT)
    model = await load_scorer(load, path)
    assert await compute_margin(model) == pytest.approx(expected, abs=1e-4)
    assert await compute_margin(base_model) != pytest.approx(expected, abs=1e-2)
    base_fingerprint = await base_model.get_fingerprint(ANY_TASK)
    assert base_fingerprint.describe_change(await model.get_fingerprint(ANY_TASK)) == "weights"


async def test_adapter_is_merged_before_quantization(load, device, tmp_path):
    pytest.importorskip("bitsandbytes")
    path = checkpoints.build_checkpoint(tmp_path / "base", "llama")
    model, tokenizer = add_adapter(path, hf.AutoModelForCausalLM)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    oracle = oracles.load_language_model(tmp_path / "merged", quantization="nf4", device=device.name)
    margin = await compute_margin(await load_scorer(load, path, quantization="nf4"))
    assert margin == pytest.approx(oracles.compute_signed_margin(*oracle, TEXT), abs=1e-4)


async def test_generator_merges_adapter(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "qwen3")
    network, tokenizer = add_adapter(path, hf.AutoModelForCausalLM, task_type="CAUSAL_LM")
    messages = [{"role": "user", "content": TEXT}]
    expected_ids, _ = oracles.generate_greedy(network, tokenizer, messages, 6)
    model = await load(GenerationModel, GeneratorConfig(model=path, dtype="float32", instruction="{narrative}"))
    [output] = await model.complete(ChatRequest(messages=messages, max_tokens=6, temperature=0))
    assert output.text == tokenizer.decode(expected_ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("architecture", "auto_class"), [("bert", hf.AutoModel), ("qwen3", hf.AutoModelForCausalLM)], ids=["base", "head"]
)
async def test_embedder_merges_adapter(load, tmp_path, architecture, auto_class):
    path = checkpoints.build_checkpoint(tmp_path, architecture, auto_class)
    network, tokenizer = add_adapter(path, auto_class)
    with torch.no_grad():
        states = network.get_base_model().base_model(**tokenizer(TEXT, return_tensors="pt"))[0]
    model = await load(EmbeddingModel, EmbedderConfig(model=path))
    result = await model.embed(EmbedRequest(texts=[TEXT]))
    np.testing.assert_allclose(result.vectors, torch.nn.functional.normalize(states.mean(1)), atol=1e-4)


async def test_reranker_uses_adapter_head(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "bert", hf.AutoModelForSequenceClassification, num_labels=1)
    network, tokenizer = add_adapter(path, hf.AutoModelForSequenceClassification, task_type="SEQ_CLS")
    expected = network(**tokenizer("the river", TEXT, return_tensors="pt")).logits.item()
    model = await load(CrossEncoderModel, RerankerConfig(model=path))
    [logit] = (await model.rerank(RerankRequest(query="the river", documents=[TEXT]))).logits
    assert logit == pytest.approx(expected, abs=1e-4)


async def test_invalid_adapter_is_refused(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path / "valid", "llama")
    add_adapter(path, hf.AutoModelForCausalLM)

    def remove_weight(file):
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        weights.pop(max(weights))
        save_file(weights, file)

    cases = [
        ("adapter_config.json", lambda file: file.unlink(), "no adapter_config.json"),
        ("adapter_config.json", lambda file: checkpoints.edit_json(file, peft_type="IA3"), "only LORA"),
        ("adapter_config.json", lambda file: checkpoints.edit_json(file, r=8), "size mismatch"),
        ("adapter_config.json", lambda file: checkpoints.edit_json(file, target_modules=["q_proj"]), "would ignore"),
        ("adapter_model.safetensors", lambda file: file.unlink(), "no adapter_model.safetensors"),
        ("adapter_model.safetensors", remove_weight, "missing weights"),
        ("model.safetensors", remove_weight, "lacks model.norm.weight"),
    ]
    for index, (file_name, damage_file, message) in enumerate(cases):
        directory = shutil.copytree(path, tmp_path / str(index))
        damage_file(directory / file_name)
        with pytest.raises(SetupError, match=message):
            await load_scorer(load, str(directory))


def test_download_includes_adapter_and_base_weights(tmp_path, monkeypatch):
    repository_files = ["adapter_config.json", "adapter_model.safetensors", "config.json", "pytorch_model.bin"]

    def download_snapshot(_model, revision, **patterns):
        for name in filter_repo_objects(repository_files, **patterns):
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    assert sorted(path.name for path in hub.download("a/b", None).iterdir()) == repository_files
