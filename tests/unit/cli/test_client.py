import pytest

from deployments.cli.client import Client
from deployments.common.errors import ServiceError
from tests.support.cascade.verify_service import FakeVerifyService

BODY = {"items": [], "allow_partial": True, "wait_for_audits": True}


def test_overload_is_retried_and_other_errors_carry_their_code(monkeypatch):
    delays_s = []
    monkeypatch.setattr(Client.send_with_retries.retry, "sleep", delays_s.append)
    responses = iter([(429, "overloaded")] * 3 + [(503, "prompt_refused")])
    with FakeVerifyService() as service, pytest.raises(ServiceError) as raised:
        service.get_request_error = lambda texts: next(responses)
        Client(service.url).send_with_retries("/v1/verify", BODY)
    assert (raised.value.status, raised.value.code) == (503, "prompt_refused")
    assert delays_s == [1, 2, 4]
