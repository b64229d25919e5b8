"""Per-request state in the router, stored in a context variable."""

import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class RequestContext:
    request_id: str
    deadline: float  # on the monotonic clock
    background: bool = False  # true for work that no client awaits, such as an audit; may run during shutdown
    counted: bool = False  # whether a model's metrics have already counted this request
    response_headers: dict[str, str] = field(default_factory=dict)

    def report_truncation(self, truncated: list[int]) -> None:
        """List the indices of truncated inputs in response headers, since some protocols have no field for them."""
        if truncated:
            self.response_headers["x-truncated-count"] = str(len(truncated))
            self.response_headers["x-truncated-indices"] = ",".join(map(str, truncated[:256]))


current_request: ContextVar[RequestContext] = ContextVar("current_request")


def start_request(deadline_s: float, request_id: str | None = None) -> RequestContext:
    """Create a context that expires in `deadline_s` seconds, and set it as `current_request`."""
    context = RequestContext(request_id or uuid.uuid4().hex, time.monotonic() + deadline_s)
    current_request.set(context)
    return context
