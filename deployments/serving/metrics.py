"""The metrics that deployments export through Ray. Label values come from the config, never from a request."""

import collections
from itertools import product
from typing import Any, cast, get_args

from ray.util.metrics import Counter, Gauge, Histogram

from deployments.common.context import start_request
from deployments.operations.inspection import Inspection
from deployments.operations.verification import Verification
from deployments.schemas.verification.messages import Status, Verdict

_LATENCY_BUCKETS_S = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 150, 600]
_BATCH_FILL_BUCKETS = [0.1, 0.25, 0.5, 0.75, 0.9]
_TASK_TAG_KEYS = ("model", "task")
_STATUS_TIMEOUT_S = 600


class ReplicaMetrics:
    """Implements the engine's `Observer`."""

    def __init__(self, model: str) -> None:
        self._tags = {"model": model}
        keys = ("model",)
        self._token_count = Counter("appellate_tokens", "Tokens processed by forward passes", keys)
        self._batch_fill = Histogram(
            "appellate_batch_fill", "A batch's size as a fraction of its token budget", _BATCH_FILL_BUCKETS, keys
        )
        self._queue_time = Histogram(
            "appellate_queue_seconds", "Time from arrival to the first forward pass", _LATENCY_BUCKETS_S, keys
        )
        self._occupancy = Gauge(
            "appellate_held", "Resources that a replica has allocated to requests", ("model", "what")
        )

    def record_step(self, tokens: int, fill: float) -> None:
        self._token_count.inc(tokens, self._tags)
        self._batch_fill.observe(fill, self._tags)

    def record_queue_time(self, waited_s: float) -> None:
        self._queue_time.observe(waited_s, self._tags)

    def record_occupancy(self, occupancy: dict[str, int]) -> None:
        for resource, amount in occupancy.items():
            self._occupancy.set(amount, {**self._tags, "what": resource})


class RouterMetrics:
    """Implements the operations' `Observer`."""

    def __init__(self) -> None:
        self._requests = Counter("appellate_requests", "Requests to a model", ("model", "status"))
        self._latency = Histogram(
            "appellate_request_seconds", "Latency of successful requests", _LATENCY_BUCKETS_S, ("model",)
        )
        self._decisions = Counter("appellate_decisions", "Decisions, by escalation reason", (*_TASK_TAG_KEYS, "reason"))
        self._served = Counter("appellate_served", "Decisions that a stand-in served", (*_TASK_TAG_KEYS, "stand_in"))
        self._up = Gauge("appellate_up", "1 if a deployment can answer", ("model",))
        self._configured = Gauge(
            "appellate_task_configured", "1 for each task that should have a status", _TASK_TAG_KEYS
        )
        self._status = Gauge("appellate_task_status", "1 for a task's current status", (*_TASK_TAG_KEYS, "status"))
        self._audit_gauges = {
            key: Gauge(f"appellate_audit_{key}", description, (*_TASK_TAG_KEYS, "alpha", "decision"))
            for key, description in [
                ("audits", "Decisions audited under the active certificate"),
                ("disagreements", "Audited decisions that the reference contradicted"),
                ("evidence", "Evidence of drift; the alarm is at 40"),
            ]
        }

    def record_request(self, model: str, status: int, seconds: float) -> None:
        self._requests.inc(1, {"model": model, "status": str(status)})
        if status == 200:
            self._latency.observe(seconds, {"model": model})

    def record_decisions(self, model: str, verdicts: list[Verdict]) -> None:
        """Count the verdicts by escalation reason, and those not escalated by the stand-in model that served them."""
        reason_counts = collections.Counter((verdict["task"], verdict["reason"]) for verdict in verdicts)
        for (task, reason), count in reason_counts.items():
            self._decisions.inc(count, {"model": model, "task": task or "none", "reason": reason or "served"})
        served_counts = collections.Counter(
            (verdict["task"], verdict["stand_in"]) for verdict in verdicts if not verdict["escalate"]
        )
        for (task, stage), count in served_counts.items():
            self._served.inc(count, {"model": model, "task": str(task), "stand_in": str(stage)})

    async def report_models(self, inspection: Inspection, verification: Verification) -> None:
        """Set the gauges for each deployment's availability and for each verifier's known tasks."""
        for name, state in inspection.get_states().items():
            self._up.set(int(state.can_answer), {"model": name})
        for name, cascade in verification.cascades.items():
            for task in cascade.known_tasks:
                self._configured.set(1, {"model": name, "task": task})

    async def report_tasks(self, verification: Verification) -> None:
        """Set the gauges for each task's certificate status, and for its audit statistics by alpha and label."""
        start_request(_STATUS_TIMEOUT_S)
        for task in await verification.list_statuses():
            tags = {"model": task["model"], "task": task["task"]}
            for status in get_args(Status):
                self._status.set(int(status == task["status"]), {**tags, "status": status})
            for level in task["levels"]:
                for (label, bound), key in product(level["bounds"].items(), self._audit_gauges):
                    bound_tags = {**tags, "alpha": str(level["alpha"]), "decision": label}
                    self._audit_gauges[key].set(cast(Any, bound)[key], bound_tags)
