"""Finds and reads the files that a config names."""

from pathlib import Path
from typing import Any

import yaml

from deployments.common.errors import SetupError

PACKAGE_ROOT = Path(__file__).parents[2]  # holds configs/ and serve_config.yaml, in a checkout and a wheel
Raw = dict[str, Any]  # parsed YAML or JSON, before validation


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: duplicate key {key.value!r}")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    """Return the parsed file. Raise `SetupError` if it is unreadable, is invalid or has a duplicate key."""
    try:
        return yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"{path}: {' '.join(str(error).split())}") from error


def resolve_local_path(raw: Any, config_directory: Path, key: str = "model") -> Any:
    """Return `raw` with `raw[key]` made absolute if it is a local path. A value that stays relative is a Hub id."""
    model = raw.get(key) if isinstance(raw, dict) else None
    if not isinstance(model, str) or not model:
        return raw
    path = config_directory / Path(model).expanduser()
    if model.startswith((".", "~", "/")) or path.is_dir():
        return {**raw, key: str(path.resolve())}
    return raw


def read_prompt_file(name: str, config_directory: Path) -> Raw:
    """Read the YAML file `name` from `config_directory`, or else from the package's configs/ directory."""
    return read_yaml(config_directory / name if (config_directory / name).exists() else PACKAGE_ROOT / "configs" / name)
