"""Reads a directory or repository in the layout that CERTA publishes."""

import json

from deployments.common.errors import SetupError
from deployments.config import hub
from deployments.config.files import Raw
from deployments.schemas.verification.certificate import CERTIFICATE_FILE, read_certificate

PUBLISHED_TASK = "published"


def read_published_settings(repository: str, revision: str | None) -> Raw:
    """Return the defaults for a verifier's config keys that a published CERTA repository specifies."""
    model_directory = hub.fetch_config_directory(repository, revision)
    try:
        certa_config = json.loads((model_directory / "certa_config.json").read_bytes())
        base_model = certa_config["base_model"]
        quantizer = certa_config["quantizer"]
        bit_width = certa_config["bits"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"certa: {repository} has no usable certa_config.json ({error!r})") from error
    if quantizer != "bnb" or bit_width not in (4, 8):
        raise SetupError(
            f"certa: {repository} is an RTN evaluation variant ({quantizer}, {bit_width} bits), which saves "
            "no memory and cannot be served; use the NF4 or INT8 repository of the same model"
        )
    certificate = read_certificate(model_directory / CERTIFICATE_FILE)
    if (model_directory / "config.json").exists():  # the repository contains the quantized weights
        checkpoint = {"model": repository, "revision": None if hub.is_local(repository) else model_directory.name}
    else:
        checkpoint = {"model": base_model}
    answer_tokens = certificate.answer_tokens
    if not answer_tokens:
        raise SetupError(f"certa: the certificate of {repository} has no answer_tokens")
    return {
        "stand_in": {**checkpoint, "quantization": "nf4" if bit_width == 4 else "int8", "dtype": "bfloat16"},
        "reference": {"model": base_model, "dtype": "bfloat16"},
        "answers": {"positive": answer_tokens["YES"], "negative": answer_tokens["NO"]},
        "default_alpha": certa_config.get("default_alpha", 0.05),
        "tasks": {PUBLISHED_TASK: {"certificate": certificate}},
    }
