"""Fetches a model's files from a local directory or from one commit of a Hub repository."""

import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import is_offline_mode, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars

from deployments.common.console import log_to_console
from deployments.common.errors import HubOutageError, MissingFilesError
from deployments.config.adapter import ADAPTER_WEIGHT_FILES

_CONFIG_PATTERNS = ["config.json", "tokenizer_config.json", "certa_*.json"]
_METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja"]
_IGNORED_PATTERNS = ["onnx/*", "openvino/*", "original/*"]
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
Result = TypeVar("Result")


def is_local(model: str) -> bool:
    """Return whether `model` is a local path, which the config loader has made absolute, and not a Hub id."""
    return Path(model).is_absolute()


def fetch_config_directory(model: str, revision: str | None) -> Path:
    """Return a directory with the model's config files. For a Hub model, the directory's name is the commit hash."""
    return _fetch_files(model, revision, _CONFIG_PATTERNS)


def fetch_metadata_files(model: str, revision: str | None) -> Path:
    """Return a directory with the model's config and tokenizer files, without downloading its weights."""
    return _fetch_files(model, revision, _METADATA_PATTERNS)


def download(model: str, revision: str | None) -> Path:
    """Return a directory with the model's metadata and weights, preferring safetensors to `pytorch_model*.bin`."""
    model_directory = _fetch_files(
        model, revision, [*_METADATA_PATTERNS, "model*.safetensors", "*_Dense/*", *ADAPTER_WEIGHT_FILES]
    )
    if not any(model_directory.glob("model*.safetensors")):
        model_directory = _fetch_files(model, revision, ["pytorch_model*.bin"])
    return model_directory


def _fetch_files(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Return a local model's directory, or download a Hub model's files that match `patterns` and return theirs.

    Raise `HubOutageError` for a transient failure, and `MissingFilesError` for any other.
    """
    if is_local(model):
        if not Path(model).is_dir():
            raise MissingFilesError(f"the directory {model} does not exist")
        return Path(model)
    disable_progress_bars()  # Ray would print each redraw as a line
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=_IGNORED_PATTERNS)
        )
    except GatedRepoError as error:
        raise MissingFilesError(f"{model} is gated: accept its licence on the Hub and set HF_TOKEN") from error
    except RepositoryNotFoundError as error:
        raise MissingFilesError(
            f"{model} is neither a directory nor a Hub model; a private model needs HF_TOKEN"
        ) from error
    except RevisionNotFoundError as error:
        raise MissingFilesError(f"{model} has no revision {revision}") from error
    except LocalEntryNotFoundError as error:
        cause = " ".join(str(error.__cause__ or "the Hub is unreachable").split())
        raise _get_error_type(error.__cause__)(f"{model} is not on disk and cannot be downloaded: {cause}") from error
    except Exception as error:  # the Hub's client lets the errors of its HTTP and storage libraries through
        raise _get_error_type(error)(f"{model} cannot be downloaded: {' '.join(str(error).split())}") from error


def _get_error_type(cause: BaseException | None) -> type[MissingFilesError]:
    """Return HubOutageError if `cause` is transient, and MissingFilesError otherwise."""
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status is not None:
        return HubOutageError if status in (408, 429) or status >= 500 else MissingFilesError
    is_local_error = isinstance(cause, ValueError) or getattr(cause, "errno", None) in _DISK_ERRNOS
    return MissingFilesError if is_offline_mode() or is_local_error else HubOutageError


def retry_until_reachable(fetch: Callable[[], Result]) -> Result:
    """Return the result of `fetch`, retrying indefinitely with linear backoff while it raises `HubOutageError`."""
    attempt = 0
    while True:
        try:
            return fetch()
        except HubOutageError as error:
            if attempt % 10 == 0:
                log_to_console(f"{error}; trying again")
            time.sleep(min(1 + attempt, 10))
            attempt += 1
