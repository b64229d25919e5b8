"""The stored audits: one queue per task, fed to the drift monitors in the order drawn.

A queue's name, "VERIFIER/TASK", is stored in the column `audits.verifier`. Release 0.1 stores one queue per verifier
there, which is drained in the same way.
"""

import json
import sqlite3
import time
from typing import NamedTuple

from deployments.cascade.audit.monitors import MonitorKey, mark_overruled, record_observation
from deployments.cascade.audit.snapshot import MISS_RATE_PREFIX
from deployments.cascade.audit.store import detect_damage
from deployments.config.models.verifier import AuditConfig

LEASE_S = 15  # an open audit that its router has not renewed for this long is orphaned
BACKLOG_WAIT_S = 10  # how long a full backlog may go without progress before the task's decisions escalate
_MIN_LOST_COUNT = 3

# Outcomes. An audit that agrees has the name of its bound as its outcome.
DIFFERS = "differs"
LOST = "lost"  # the reference gave no answer within `timeout_s`
SKIPPED = "skipped"  # no stand-in decision was compared: the router crashed, or the request escalated


class Draw(NamedTuple):
    """A request that was sampled for audit."""

    id: str  # an idempotency key, so that a retried call opens no second ticket
    calibration_hash: str
    alpha: float
    bound: str | None  # the bound that the stand-in's decision falls under; None if no stage cleared its threshold
    prompt_hash: str


class MissObservation(NamedTuple):
    """The reference gave `label`, which has a certified miss rate."""

    label: str
    max_miss_rate: float
    is_missed: bool  # whether a stand-in served another label
    monitor_count: int  # labels with a certified miss rate, which share one false-alarm budget


class AuditResult(NamedTuple):
    outcome: str
    miss_observation: MissObservation | None = None


class AuditQueues:
    """One verifier's queues, within one transaction."""

    def __init__(self, connection: sqlite3.Connection, verifier: str, config: AuditConfig) -> None:
        self._connection = connection
        self._verifier = verifier
        self._config = config
        self._now = time.time()

    def open_tickets(self, task: str, draws: list[Draw]) -> list[int]:
        """Store a ticket for each draw and return the tickets. Return an empty list if the task's backlog is full."""
        existing = self._connection.execute(
            "SELECT ticket FROM draws WHERE draw_id IN (SELECT value FROM json_each(?)) ORDER BY ticket",
            [json.dumps([draw.id for draw in draws])],
        ).fetchall()
        if existing:
            return [ticket for [ticket] in existing]
        queue = f"{self._verifier}/{task}"
        backlog, _ = self._measure_backlog(queue)
        if backlog >= self._config.max_backlog:
            return []
        tickets = []
        for draw in draws:
            [ticket] = self._connection.execute(
                "INSERT INTO audits (verifier, evidence, alpha, class, opened) VALUES (?, ?, ?, ?, ?) RETURNING ticket",
                [queue, draw.calibration_hash, draw.alpha, draw.bound, self._now],
            ).fetchone()
            self._connection.execute("INSERT INTO draws VALUES (?, ?, ?)", [ticket, draw.id, draw.prompt_hash])
            self._connection.execute("INSERT INTO audit_details VALUES (?, ?, NULL)", [ticket, self._now + LEASE_S])
            tickets.append(ticket)
        return tickets

    def renew_leases(self, tickets: list[int]) -> None:
        self._connection.executemany(
            "UPDATE audit_details SET lease_expiry = ? WHERE ticket = ?",
            [(self._now + LEASE_S, ticket) for ticket in tickets],
        )

    def close_tickets(self, results: dict[int, AuditResult]) -> None:
        """Store each ticket's result. A ticket that is already closed keeps its first result."""
        for ticket, result in results.items():
            update = self._connection.execute(
                "UPDATE audits SET outcome = ? WHERE ticket = ? AND outcome IS NULL", [result.outcome, ticket]
            )
            if update.rowcount and result.miss_observation:
                self._connection.execute(
                    "UPDATE audit_details SET miss_observation = ? WHERE ticket = ?",
                    [json.dumps(result.miss_observation), ticket],
                )

    def update_monitors(self, expire_leases: bool) -> None:
        """Feed each queue's finished audits to the drift monitors, and delete old audits that were counted."""
        for queue in self._list_queues("counted = 0"):
            self._drain_queue(queue, expire_leases)
        self._connection.execute(
            "DELETE FROM audits WHERE opened < ?1 AND counted AND (verifier = ?2 OR verifier GLOB ?2 || '/*')",
            [self._get_window_start(), self._verifier],
        )

    def find_errors(self) -> dict[str, str]:
        """Return, for each task whose audit is not working, the reason."""
        errors = {}
        for queue in self._list_queues(f"outcome = '{LOST}'"):
            closed_count, lost_count = self._connection.execute(
                "SELECT count(outcome), total(outcome = ?) FROM audits "
                "WHERE verifier = ? AND opened >= ? AND outcome != ?",
                [LOST, queue, self._get_window_start(), SKIPPED],
            ).fetchone()
            if lost_count >= _MIN_LOST_COUNT and lost_count > self._config.max_lost_share * closed_count:
                errors[_get_task_name(queue)] = f"{lost_count:.0f} of the last {closed_count} audits were lost"
        for queue in self._list_queues("counted = 0"):
            backlog, last_opened = self._measure_backlog(queue)
            if backlog >= self._config.max_backlog and self._now - last_opened > BACKLOG_WAIT_S:
                errors[_get_task_name(queue)] = f"{backlog} audits are waiting"
        return errors

    def _drain_queue(self, queue: str, expire_leases: bool) -> None:
        """Feed `queue`'s audits to the drift monitors in ticket order, up to the first that is still open.

        An expired lease closes an audit as SKIPPED (if `expire_leases`), and a timeout closes it as LOST.
        Completion order is not used, since it depends on the prompt and would bias a monitor.
        """
        while True:
            row = self._connection.execute(
                "SELECT ticket, evidence, alpha, class, prompt, opened, outcome, lease_expiry, miss_observation "
                "FROM audits LEFT JOIN draws USING (ticket) LEFT JOIN audit_details USING (ticket) "
                "WHERE verifier = ? AND counted = 0 ORDER BY ticket LIMIT 1",
                [queue],
            ).fetchone()
            if row is None:
                return
            ticket, calibration_hash, alpha, bound, prompt_hash, opened, outcome, lease_expiry, observation = row
            if outcome is None:
                if expire_leases and lease_expiry is not None and self._now > lease_expiry:
                    outcome = SKIPPED
                elif self._now >= opened + self._config.timeout_s:
                    outcome = LOST
                else:
                    return
            draw = Draw("", calibration_hash, alpha, bound, prompt_hash)
            self._count_audit(_get_task_name(queue), draw, AuditResult(outcome, _parse_miss_observation(observation)))
            self._connection.execute("UPDATE audits SET counted = 1, outcome = ? WHERE ticket = ?", [outcome, ticket])

    def _count_audit(self, task: str, draw: Draw, result: AuditResult) -> None:
        """Update the disagreement monitor and the miss-rate monitor that one audit belongs to.

        A prompt adds at most one disagreement, and from then on the reference answers it. Its copies that were already
        drawn are ignored. The other audits sample the decisions that are still served, whose risk is no higher than
        that of all decisions, so the false-alarm bound holds however often a client repeats a prompt.
        """
        if draw.bound is not None and result.outcome not in (LOST, SKIPPED):
            # An audit that agrees has the name of its bound as its outcome.
            disagreed = result.outcome != draw.bound
            if disagreed and draw.prompt_hash:
                is_new_prompt = mark_overruled(self._connection, draw.calibration_hash, draw.prompt_hash)
                if not is_new_prompt:
                    return
            key = MonitorKey(draw.calibration_hash, draw.alpha, draw.bound)
            record_observation(self._connection, task, key, draw.alpha, disagreed)
        miss = result.miss_observation
        if miss:
            key = MonitorKey(draw.calibration_hash, draw.alpha, MISS_RATE_PREFIX + miss.label)
            record_observation(self._connection, task, key, miss.max_miss_rate, miss.is_missed, miss.monitor_count)

    def _measure_backlog(self, queue: str) -> tuple[int, float]:
        """Return the number of audits that wait for the reference, and when the newest of them was opened."""
        return self._connection.execute(
            "SELECT count(*), coalesce(max(opened), 0) FROM audits "
            "WHERE verifier = ? AND counted = 0 AND outcome IS NULL",
            [queue],
        ).fetchone()

    def _list_queues(self, sql_condition: str) -> list[str]:
        """List this verifier's queues that have a row matching `sql_condition`. The condition needs a partial index."""
        rows = self._connection.execute(f"SELECT DISTINCT verifier FROM audits WHERE {sql_condition}").fetchall()
        return [queue for [queue] in rows if queue.partition("/")[0] == self._verifier]

    def _get_window_start(self) -> float:
        """Return the time from which lost audits count towards `max_lost_share`."""
        return self._now - 2 * self._config.timeout_s


def _get_task_name(queue: str) -> str:
    return queue.partition("/")[2]


def _parse_miss_observation(content: str | None) -> MissObservation | None:
    with detect_damage("an audit's miss observation"):
        return MissObservation(*json.loads(content)) if content else None
