"""API key authentication."""

import hmac
from typing import Literal

from starlette.datastructures import Headers

from deployments.common.errors import ForbiddenError, UnauthorizedError
from deployments.config.application import Config, hash_api_key

AccessLevel = Literal["public", "api_key", "admin_key"]
_BEARER_PREFIX = "bearer "


def check_api_key(config: Config, access: AccessLevel, headers: Headers) -> None:
    """Raise if the headers lack the key that `access` requires. The admin key is accepted on every route.

    A key that is not configured is not required.
    """
    if access == "public" or not (config.api_key_digest or config.admin_key_digest):
        return
    digests = [hash_api_key(key.encode("latin-1")) for key in _read_api_keys(headers)]
    if config.admin_key_digest and _contains_digest(digests, config.admin_key_digest):
        return
    if config.api_key_digest and not _contains_digest(digests, config.api_key_digest):
        raise UnauthorizedError("send the API key as `Authorization: Bearer KEY`")
    if config.admin_key_digest and access == "admin_key":
        raise ForbiddenError("only the key in APPELLATE_ADMIN_KEY may calibrate or change what is served")


def _read_api_keys(headers: Headers) -> list[str]:
    """Return the keys in `Authorization` and in Azure's `api-key`. A missing header gives an empty string."""
    authorization = headers.get("authorization", "")
    if authorization.lower().startswith(_BEARER_PREFIX):
        authorization = authorization[len(_BEARER_PREFIX) :]
    return [authorization, headers.get("api-key", "")]


def _contains_digest(digests: list[str], expected_digest: str) -> bool:
    """Return whether `expected_digest` is in `digests`, comparing each in constant time."""
    return any(hmac.compare_digest(digest, expected_digest) for digest in digests)
