"""The commands' HTTP client for the service."""

import os
from typing import Any

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from deployments.common.errors import (
    BillingError,
    ContextLengthError,
    OverloadedError,
    RequestTooLargeError,
    ServiceError,
)

_ERROR_TYPES = {
    error_type.code: error_type
    for error_type in (BillingError, OverloadedError, RequestTooLargeError, ContextLengthError)
}


class ServiceUnreachableError(ServiceError):
    """The request got no HTTP response."""

    code = "service_unreachable"


class Client:
    def __init__(self, url: str, *, admin: bool = False) -> None:
        api_key = os.environ.get("APPELLATE_API_KEY")
        if admin:
            api_key = os.environ.get("APPELLATE_ADMIN_KEY") or api_key
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(3600, connect=10))

    @retry(
        retry=retry_if_exception_type(OverloadedError),
        wait=wait_exponential(max=30),
        stop=stop_after_attempt(9),
        reraise=True,
    )
    def send_with_retries(self, path: str, body: Any = None) -> Any:
        """Call `send_request`, and retry while the service is overloaded."""
        return self.send_request(path, body)

    def send_request(self, path: str, body: Any = None) -> Any:
        """POST `body`, or GET if it is None, and return the JSON. Raise a ServiceError with `status` and `code`."""
        method = "GET" if body is None else "POST"
        try:
            response = self._http.request(method, self._url + path, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServiceUnreachableError(f"no response from {self._url} ({error}); is the service running?") from None
        if not response.is_success:
            raise self._parse_error(response)
        try:
            return response.json()
        except ValueError:
            raise self._parse_error(response) from None

    def fetch_task_status(self, name: str, model: str | None, hint: str = "") -> dict[str, Any]:
        """Return the task's status. `hint` is appended to the error if the task does not exist."""
        statuses = [
            status for status in self.send_with_retries("/v1/certificates")["tasks"] if model in (None, status["model"])
        ]
        for status in statuses:
            if status["task"] == name:
                return status
        task_names = [status["task"] for status in statuses]
        raise ServiceError(f"the service has no task {name}; its tasks are {task_names}{hint}")

    def _parse_error(self, response: httpx.Response) -> ServiceError:
        try:
            content = response.json()
            message = str(content["error"])
            code = str(content["code"])
        except (ValueError, KeyError, TypeError):
            message = f"{self._url} returned HTTP {response.status_code} with a body that is not Appellate's"
            code = OverloadedError.code if response.status_code == OverloadedError.status else "unexpected_response"
        if response.status_code == 401:
            message += "; set APPELLATE_API_KEY"
        elif response.status_code == 403:
            message += "; set APPELLATE_ADMIN_KEY"
        error = _ERROR_TYPES.get(code, ServiceError)(message)
        error.code = code
        error.status = response.status_code
        return error
