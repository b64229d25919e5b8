"""Tracks which model snapshots an endpoint currently serves."""

from dataclasses import dataclass

from deployments.schemas.verification.snapshots import join_snapshots, normalize_model_name

_INITIAL_WINDOW = 200  # in replies
_WINDOW_GROWTH_FACTOR = 100
_MAX_SNAPSHOTS = 16


@dataclass
class _History:
    last_reply_index: int
    window: int = _INITIAL_WINDOW


class SnapshotTracker:
    """A snapshot is current until `window` consecutive replies come from others.

    If it then returns, its window grows, so that a rarely served snapshot does not keep entering and leaving the set.
    """

    def __init__(self) -> None:
        self._reply_count = 0
        self._histories: dict[str, _History] = {}  # least recently seen first

    def record_reply(self, model: str) -> None:
        """Record that a reply came from the provider's model version `model`. An empty name is ignored."""
        name = normalize_model_name(model)
        if not name:
            return
        history = self._histories.pop(name, None) or _History(self._reply_count)
        if not self._is_current(history):
            history.window *= _WINDOW_GROWTH_FACTOR
        self._reply_count += 1
        history.last_reply_index = self._reply_count
        self._histories[name] = history
        if len(self._histories) > _MAX_SNAPSHOTS:
            del self._histories[next(iter(self._histories))]

    def get_snapshot(self) -> str | None:
        """Return the provider's current model versions, comma-separated, or None if no reply has named one."""
        return join_snapshots(name for name, history in self._histories.items() if self._is_current(history))

    def _is_current(self, history: _History) -> bool:
        return self._reply_count - history.last_reply_index < history.window
