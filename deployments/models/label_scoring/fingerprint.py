"""The inputs of a `ModelFingerprint`: the probe prompts, and the hashes of the checkpoint's files.

Stored certificates contain the margins of these prompts and the hashes of these files, so never change them.
"""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deployments.config.adapter import ADAPTER_FILES, has_adapter
from deployments.schemas.verification.fingerprint import hash_json
from deployments.schemas.verification.messages import Prompt

_PROBE_COUNT = 16
_PROBE_WORDS = (
    "is the a river patient city was not in of with water fever built north does has two early before "
    "after king test small red music than and may school from iron"
)
_WEIGHT_FILES = ["config.json", "model*.safetensors", "pytorch_model*.bin"]
_TOKENIZER_FILES = ["tokenizer*", "vocab.*", "merges.txt", "*.model", "*tokens*.json", "chat_template.*"]


def build_probe_prompts(task_name: str, field_names: list[str]) -> list[Prompt]:
    """Return the fixed prompts of pseudorandom words whose logit margins identify a model in its fingerprint.

    They fill the template fields `field_names` if there are any, and are otherwise raw text.
    """
    generator = random.Random(0)
    words = _PROBE_WORDS.split()

    def generate_text(word_count: int) -> str:
        # Unlike `choice`, `random` is stable across Python versions.
        return " ".join(words[int(generator.random() * len(words))] for _ in range(word_count))

    if field_names:
        return [
            Prompt(task=task_name, fields={name: generate_text(2 + index // 2) for name in field_names})
            for index in range(_PROBE_COUNT)
        ]
    return [Prompt(task=task_name, inputs=generate_text(4 + index) + "?") for index in range(_PROBE_COUNT)]


def hash_weight_files(model_directory: Path) -> str:
    """Return one hash of the checkpoint's config, its weights and any LoRA adapter."""
    base_hash = _hash_files(model_directory, _WEIGHT_FILES)
    if not has_adapter(model_directory):
        return base_hash
    return hash_json([base_hash, _hash_files(model_directory, ADAPTER_FILES)])


def hash_tokenizer_files(model_directory: Path) -> str:
    """Return one hash of the checkpoint's tokenizer files and chat template."""
    return _hash_files(model_directory, _TOKENIZER_FILES)


def _hash_files(model_directory: Path, patterns: list[str]) -> str:
    """Return one hash of the contents of all files that match the glob `patterns`."""
    paths = sorted({path for pattern in patterns for path in model_directory.glob(pattern) if path.is_file()})
    if any(path.suffix == ".safetensors" for path in paths):  # a copy in the older format is never loaded
        paths = [path for path in paths if path.suffix != ".bin"]
    with ThreadPoolExecutor(8) as executor:
        return hash_json(list(executor.map(_hash_file, paths)))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
