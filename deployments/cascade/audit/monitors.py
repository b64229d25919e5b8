"""Stores the drift monitors, and the prompts on which an audit overruled a stand-in."""

import json
import sqlite3
from dataclasses import asdict
from typing import NamedTuple

from deployments.cascade.audit.snapshot import MISS_RATE_PREFIX
from deployments.cascade.audit.store import detect_damage
from deployments.cascade.stats.monitor import Monitor
from deployments.common.console import log_to_console
from deployments.schemas.verification.certificate import POOLED


class MonitorKey(NamedTuple):
    calibration_hash: str
    alpha: float  # the certificate's level
    name: str  # the name of a disagreement bound, or MISS_RATE_PREFIX and a label


def read_monitors(connection: sqlite3.Connection) -> dict[MonitorKey, Monitor]:
    rows = connection.execute("SELECT evidence, alpha, class, state FROM monitors")
    return {MonitorKey(*key): _parse_monitor(state) for *key, state in rows}


def record_observation(
    connection: sqlite3.Connection, task: str, key: MonitorKey, max_rate: float, is_error: bool, monitor_count: int = 1
) -> None:
    """Add one observation to the drift monitor `key`, which tests `max_rate`. Log a message if it newly alarms."""
    row = connection.execute("SELECT state FROM monitors WHERE (evidence, alpha, class) = (?, ?, ?)", key).fetchone()
    monitor = _parse_monitor(row[0]) if row else Monitor(max_rate)
    was_alarmed = monitor.alarmed
    monitor.record(is_error, monitor_count)
    state = json.dumps(asdict(monitor))
    connection.execute("REPLACE INTO monitors VALUES (?, ?, ?, ?, ?)", [*key, monitor.alarmed, state])
    if monitor.alarmed and not was_alarmed:
        log_to_console(_describe_alarm(task, key, max_rate))


def mark_overruled(connection: sqlite3.Connection, calibration_hash: str, keyed_prompt_hash: str) -> bool:
    """Record that the reference model disagrees with the stand-in on a prompt. Return False if already recorded."""
    insert = connection.execute("INSERT OR IGNORE INTO overruled VALUES (?, ?)", [calibration_hash, keyed_prompt_hash])
    return insert.rowcount > 0


def _parse_monitor(state: str) -> Monitor:
    with detect_damage("a drift monitor"):
        return Monitor(**json.loads(state))


def _describe_alarm(task: str, key: MonitorKey, max_rate: float) -> str:
    if key.name.startswith(MISS_RATE_PREFIX):
        stopped = "other labels'"
        cause = f"the miss rate of {key.name.removeprefix(MISS_RATE_PREFIX)} exceeds {max_rate:.0%}"
    else:
        stopped = "all" if key.name == POOLED else key.name.removeprefix("=")
        cause = f"disagreement exceeds alpha={key.alpha}"
    location = f" in task {task}" if task else ""
    return f"drift{location}: {cause}, so {stopped} decisions now escalate at every alpha; see GET /v1/certificates"
