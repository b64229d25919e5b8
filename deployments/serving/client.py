"""Calls another deployment over a `Transport`, with the request's deadline, retries and liveness checks."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

from ray.serve.handle import DeploymentHandle

from deployments.common.context import current_request
from deployments.common.errors import DeadlineExceededError, ServiceError, StaleReplicaError, UnavailableError
from deployments.schemas.deployment import State
from deployments.serving.handle_transport import HandleTransport
from deployments.serving.transport import ReplicaDiedError, ReplicaLostError, Transport
from deployments.serving.unix_socket.connection import CONNECT_METHOD
from deployments.serving.unix_socket.transport import UnixSocketTransport

_MAX_LOST_REPLICAS = 3  # per call, since the call itself may be what kills them
_RETRY_DELAY_S = 0.25
_OVERDUE_S = 1
_CONTROL_CALL_TIMEOUT_S = 4
_DEADLINE_TOLERANCE_S = 0.01  # the event loop may fire a timer slightly early
_END_OF_STREAM = object()


class _PendingCall(NamedTuple):
    start_time: float
    wait_for_replica: bool  # whether the call keeps waiting while a lost replica is replaced
    is_background: bool


class _MethodProxy:
    """Turns `remote.embed(request)` into a remote call. A method named `stream_...` is an async generator."""

    def __init__(self, client: "DeploymentClient", wait_for_replica: bool) -> None:
        self._client = client
        self._wait_for_replica = wait_for_replica

    def __getattr__(self, method: str) -> Any:
        if method.startswith("stream_"):
            return partial(self._client.stream, method)
        return partial(self._client.call, self._wait_for_replica, method)


class DeploymentClient:
    """Implements `Deployment` for any interface."""

    def __init__(self, name: str, handle: DeploymentHandle, replica_lost: asyncio.Event) -> None:
        self._name = name
        self._replica_lost = replica_lost
        self._handle_transport = HandleTransport(name, handle)
        self._socket_transport: UnixSocketTransport | None = None
        self._is_socket_enabled = False
        self._is_on_other_node = False
        self._pending_calls: dict[asyncio.Timeout, _PendingCall] = {}
        self._reported_state = State("starting")  # from Serve's controller, which detects a failure seconds late
        self._is_unresponsive = False
        self._is_stopping = False
        self.remote: Any = _MethodProxy(self, wait_for_replica=True)
        self.remote_fail_fast: Any = _MethodProxy(self, wait_for_replica=False)

    @property
    def state(self) -> State:
        """The state that Serve's controller reported, except that a ready but unresponsive replica is `starting`."""
        if self._is_unresponsive and self._reported_state.name == "ready":
            return State("starting", reason="its replica does not answer", recovering=True)
        return self._reported_state

    async def call(self, wait_for_replica: bool, method: str, *args: Any) -> Any:
        """Call `method` on a replica and return its result, retrying if the replica is lost.

        With `wait_for_replica`, wait while a replica is recovering or has an old config. Otherwise raise immediately.
        """
        lost_replica_ids: set[object] = set()
        while True:
            self._check_available(wait_for_replica)
            try:
                return await self._await_result(self._select_transport().call(method, args), wait_for_replica)
            except ReplicaLostError as error:
                await _wait_before_retry(error, lost_replica_ids)
            except StaleReplicaError:
                if not wait_for_replica:
                    raise
                await asyncio.sleep(_RETRY_DELAY_S)

    async def stream(self, method: str, *args: Any) -> AsyncGenerator[Any, None]:
        """Yield the method's items. The call is retried only if no item has been yielded."""
        lost_replica_ids: set[object] = set()
        has_yielded = False
        while True:
            self._check_available(wait_for_replica=True)
            try:
                async with aclosing(self._select_transport().stream(method, args)) as items:
                    while True:
                        item = await self._await_result(anext(items, _END_OF_STREAM), wait_for_replica=True)
                        if item is _END_OF_STREAM:
                            return
                        has_yielded = True
                        yield item
            except ReplicaLostError as error:
                if has_yielded:
                    raise
                await _wait_before_retry(error, lost_replica_ids)

    def update_state(self, state: State) -> None:
        """Store the state that Serve's controller reported, and fail the pending calls that cannot succeed in it."""
        self._reported_state = state
        self._abort_pending_calls()

    def begin_shutdown(self) -> None:
        """Fail pending and new calls, except those of background requests, such as audits, which no client awaits."""
        self._is_stopping = True
        self._abort_pending_calls()

    def set_socket_enabled(self, is_enabled: bool) -> None:
        """Set whether calls may use the Unix socket instead of the Serve handle.

        Enable it only for a single replica, since Serve neither balances nor counts the calls on the socket.
        """
        self._is_socket_enabled = is_enabled
        if not is_enabled:
            self._is_on_other_node = False  # the next replica may be on this node

    async def ensure_socket(self) -> None:
        """Open the Unix socket if it is enabled and closed, unless the replica is known to be on another node."""
        is_open = self._socket_transport is not None and self._socket_transport.is_open
        if self._is_socket_enabled and not self._is_on_other_node and not is_open:
            self._socket_transport = await UnixSocketTransport.open(self._name, self._request_connection)

    async def check_liveness(self) -> None:
        """Ping the replica if a call is pending for over `_OVERDUE_S`, or the replica is marked unresponsive.

        The result sets or clears that mark. While it is set, calls that do not wait for a replica fail.
        """
        oldest_call = next(iter(self._pending_calls.values()), None)
        is_overdue = oldest_call is not None and time.monotonic() - oldest_call.start_time > _OVERDUE_S
        if self._reported_state.name == "ready" and (is_overdue or self._is_unresponsive):
            self._is_unresponsive = await self.ping() is None
            self._abort_pending_calls()

    async def ping(self) -> str | None:
        """Return the device of the replica that responds, or None if none does."""
        return await self._send_control_call("ping")

    async def _request_connection(self, path: str) -> bool:
        """Ask the replica to connect to the Unix socket at `path`, and return whether it did."""
        is_connected = await self._send_control_call(CONNECT_METHOD, path)
        # False means that the replica cannot reach `path`. None means no response, so its node is still unknown.
        self._is_on_other_node = is_connected is False
        return is_connected is True

    async def _send_control_call(self, method: str, *args: Any) -> Any:
        """Call `method` through the Serve handle, without retries. Return None on a timeout or a transport error."""
        try:
            async with asyncio.timeout(_CONTROL_CALL_TIMEOUT_S):
                return await self._handle_transport.call(method, args)
        except (TimeoutError, ServiceError):
            return None

    def _select_transport(self) -> Transport:
        if self._is_socket_enabled and self._socket_transport and self._socket_transport.is_open:
            return self._socket_transport
        return self._handle_transport

    async def _await_result(self, response: Awaitable[Any], wait_for_replica: bool) -> Any:
        """Return the result of `response`, or raise it if it is a `ServiceError`. Also record a lost replica.

        Raise `DeadlineExceededError` at the request's deadline, and `UnavailableError` if `_abort_pending_calls`
        expires the timeout earlier.
        """
        request = current_request.get()
        now = time.monotonic()
        timeout = asyncio.timeout(request.deadline - now)
        try:
            async with timeout:
                self._pending_calls[timeout] = _PendingCall(now, wait_for_replica, request.background)
                result = await response
        except TimeoutError:
            if time.monotonic() >= request.deadline - _DEADLINE_TOLERANCE_S:
                raise DeadlineExceededError(f"{self._name} did not answer within the request's deadline") from None
            raise self._build_unavailable_error() from None
        except ReplicaLostError as error:
            if isinstance(error, ReplicaDiedError) and self._reported_state.replicas == 1:
                self._is_unresponsive = True
            self._replica_lost.set()
            raise
        finally:
            self._pending_calls.pop(timeout, None)
        if isinstance(result, ServiceError):
            raise result
        return result

    def _is_unavailable(self, wait_for_replica: bool, is_background: bool) -> bool:
        """Return whether a call must fail now. A background call, which no client awaits, may run during shutdown."""
        state = self.state
        if state.name == "down" or (state.recovering and not wait_for_replica):
            return True
        return self._is_stopping and not is_background

    def _build_unavailable_error(self) -> UnavailableError:
        if self._is_stopping:
            return UnavailableError("the service is stopping")
        return UnavailableError(f"{self._name} is down: {self.state.reason}")

    def _check_available(self, wait_for_replica: bool) -> None:
        if self._is_unavailable(wait_for_replica, current_request.get().background):
            raise self._build_unavailable_error()

    def _abort_pending_calls(self) -> None:
        """Fail each pending call for which `_is_unavailable` holds, by expiring its timeout. Serve would queue it."""
        for timeout, call in self._pending_calls.items():
            if self._is_unavailable(call.wait_for_replica, call.is_background) and not timeout.expired():
                timeout.reschedule(0)


async def _wait_before_retry(error: ReplicaLostError, lost_replica_ids: set[object]) -> None:
    """Add the lost replica to `lost_replica_ids` and sleep, or raise `error` if the set exceeds its limit.

    Only distinct replicas count, since Serve may select the same dead replica until its next health check.
    """
    lost_replica_ids.add(error.replica_id)
    if len(lost_replica_ids) > _MAX_LOST_REPLICAS:
        raise error
    await asyncio.sleep(_RETRY_DELAY_S)
