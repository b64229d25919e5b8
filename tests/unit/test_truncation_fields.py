"""A request that names no truncation side leaves the choice to the checkpoint, on every route."""

import pytest

from deployments.api.protocols.tei import TruncatingBody
from deployments.api.protocols.vllm import VllmTruncation
from deployments.schemas.reranking import RerankRequest


@pytest.mark.parametrize(("side", "expected"), [(None, None), ("left", "start"), ("right", "end")])
def test_truncation_side_defaults_to_checkpoint(side, expected):
    assert TruncatingBody(**{"truncation_direction": side} if side else {}).truncation_side == expected
    assert VllmTruncation(**{"truncation_side": side} if side else {}).get_truncation_side() == expected


def test_rerank_request_has_no_default_side():
    assert RerankRequest(query="a", documents=["b"]).truncate is None
