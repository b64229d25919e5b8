"""Extends a drift alarm from the certificate that raised it to any certificate that mostly reuses its rows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from deployments.cascade.stats.overlap import estimate_overlap
from deployments.schemas.verification.certificate import Certificate

_MIN_REUSED_SHARE = 0.5


class EffectiveAlarms(NamedTuple):
    monitor_names: dict[str, set[str]]  # by the calibration hash of a certificate in force
    reused_row_shares: dict[str, float]  # by task


def resolve_alarms(
    alarms: Iterable[tuple[str, str]], active: Mapping[str, Certificate], history: Iterable[Certificate]
) -> EffectiveAlarms:
    """Return the drift alarms that apply to the `active` certificates: their own, and those inherited from `history`.

    Each of `alarms` is a (calibration hash, monitor name) pair.
    """
    raised: dict[str, set[str]] = {}
    for calibration_hash, monitor_name in alarms:
        raised.setdefault(calibration_hash, set()).add(monitor_name)
    effective = EffectiveAlarms({key: set(names) for key, names in raised.items()}, {})
    if not raised:
        return effective
    for alarmed in history:
        if alarmed.calibration_hash not in raised:
            continue
        for task, certificate in active.items():
            if alarmed.task not in (None, task):
                continue
            reused_share = _estimate_reused_share(certificate, alarmed)
            if reused_share >= _MIN_REUSED_SHARE:
                effective.monitor_names.setdefault(certificate.calibration_hash, set()).update(
                    raised[alarmed.calibration_hash]
                )
                effective.reused_row_shares[task] = reused_share
    return effective


def _estimate_reused_share(new: Certificate, old: Certificate) -> float:
    """Estimate the share of `new`'s calibration rows that `old` was also calibrated on."""
    new_calibration = new.calibration
    old_calibration = old.calibration
    if new_calibration is None and old_calibration is None:
        # All published files for one model and method come from the same rows.
        return float((new.method, new.base_model) == (old.method, old.base_model))
    if new_calibration is None or old_calibration is None:
        return 0
    if new_calibration.rows_digest == old_calibration.rows_digest:
        return 1
    if new_calibration.rows_sketch and old_calibration.rows_sketch:
        return estimate_overlap(new_calibration.rows_sketch, old_calibration.rows_sketch)
    # Without a sketch, compare the class sizes. Those of an independent sample differ by far more than the tolerance.
    if not (new.levels and old.levels):
        return 0
    new_level = next(iter(new.levels.values()))
    old_level = next(iter(old.levels.values()))
    difference = abs(new_level.tested_yes - old_level.tested_yes) + abs(new_level.tested_no - old_level.tested_no)
    return float(difference <= max(2, new_calibration.rows / 500))
