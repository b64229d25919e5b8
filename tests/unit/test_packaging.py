"""The project's declared dependencies and build settings."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from benchmarks.support import peers
from tests.support.cluster import ROOT


def normalize_name(name):
    """Return the lowercase, hyphenated distribution name of a requirement."""
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


def test_every_imported_package_is_declared():
    declared = set(map(normalize_name, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    imported = set()
    for path in [ROOT / "graph.py", *(ROOT / "deployments").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            names = (
                [alias.name for alias in node.names]
                if isinstance(node, ast.Import)
                else [getattr(node, "module", None)]
            )
            imported.update(name.split(".")[0] for name in names if name)
    providers = packages_distributions()
    third_party = imported - sys.stdlib_module_names - {"deployments"}
    assert {name for name in third_party if not declared & set(map(normalize_name, providers[name]))} == set()
    assert {"sentencepiece", "protobuf"} <= declared  # transformers imports these if a tokenizer has only spiece.model


def test_image_has_nvidia_library_path():
    assert re.search(r"LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", (ROOT / "configs/cluster/Dockerfile").read_text())


def test_benchmark_rejects_non_native_llama_cpp():
    peers.require_native_build("system_info: CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 |", "AVX2")
    with pytest.raises(SystemExit, match="GGML_NATIVE"):
        peers.require_native_build("system_info: CPU : SSE3 = 1 | LLAMAFILE = 1 |", "AVX2")
