"""The report's two kinds of chart, as inline SVG."""

import numpy as np

from deployments.cascade.stats.learn_then_test import Outcome, compute_upper_limit, count_at_or_above, get_pilot_size

# The edges of the plot area, in SVG units.
_LEFT = 52
_RIGHT = 440
_TOP = 14
_BOTTOM = 230


class _Plot:
    def __init__(self, x_label: str, x_max: float, y_label: str, y_max: float, unit: str = "") -> None:
        self._x_max = x_max
        self._y_max = y_max
        self.elements = [
            f'<text x="{(_LEFT + _RIGHT) / 2}" y="266" text-anchor="middle">{x_label}</text>',
            f'<text transform="translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)" text-anchor="middle">{y_label}</text>',
        ]
        for tick in _compute_ticks(x_max):
            self.add_label(self.scale_x(tick), _BOTTOM + 16, f"{tick:g}{unit}", "middle")
        for tick in _compute_ticks(y_max):
            self.add_line([0, x_max], [tick, tick], "grid")
            self.add_label(_LEFT - 6, self.scale_y(tick) + 4, f"{tick:g}{unit}", "end")

    def scale_x(self, value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / self._x_max, 1)

    def scale_y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * min(value / self._y_max, 1), 1)

    def add_line(self, xs: list[float], ys: list[float], style: str) -> None:
        points = " ".join(
            f"{self.scale_x(x)},{self.scale_y(y)}" for x, y in zip(xs, ys, strict=True) if y <= self._y_max
        )
        self.elements.append(f'<polyline class="{style}" points="{points}"/>')

    def add_label(self, x: float, y: float, text: str, anchor: str = "start") -> None:
        self.elements.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>')

    def render_svg(self, description: str) -> str:
        return f'<svg viewBox="0 0 500 272" role="img" aria-label="{description}">{"".join(self.elements)}</svg>'


def render_risk_chart(margins: np.ndarray, disagrees: np.ndarray, outcomes: dict[float, Outcome], delta: float) -> str:
    """Plot the disagreement rate and its upper confidence limit against coverage, and mark each alpha's threshold."""
    pilot_size = get_pilot_size(len(margins))
    margins = margins[pilot_size:]
    disagrees = disagrees[pilot_size:]
    thresholds = np.unique(np.quantile(margins, np.linspace(0, 1, 201), method="lower"))
    served = count_at_or_above(margins, thresholds)
    disagreeing = count_at_or_above(margins[disagrees], thresholds)
    coverage = list(100 * served / len(margins))
    plot = _Plot("Decisions served", 100, "Disagreement among them", 120 * max(*outcomes, disagrees.mean()), "%")
    for alpha in outcomes:
        plot.add_line([0, 100], [100 * alpha] * 2, "alpha")
        plot.add_label(_RIGHT + 5, plot.scale_y(100 * alpha) + 4, f"α {100 * alpha:g}%")
    plot.add_line(coverage, list(100 * compute_upper_limit(served, disagreeing, delta)), "bound")
    plot.add_line(coverage, list(100 * disagreeing / served), "risk")
    for alpha, outcome in outcomes.items():
        if outcome.threshold is not None:
            x = plot.scale_x(100 * outcome.coverage)
            y = plot.scale_y(100 * alpha)
            plot.elements.append(f'<circle class="chosen" cx="{x}" cy="{y}" r="4.5"/>')
            plot.add_label(x - 7, y - 6, f"τ = {outcome.threshold:.3g}", "end" if outcome.coverage > 0.2 else "start")
    return plot.render_svg("Disagreement against coverage")


def render_margin_chart(margins: np.ndarray, disagrees: np.ndarray, outcomes: dict[float, Outcome]) -> str:
    """Plot a histogram of all margins and of the disagreeing rows' margins, with a line at each threshold."""
    thresholds = {outcome.threshold for outcome in outcomes.values() if outcome.threshold is not None}
    max_value = max(float(np.quantile(margins, 0.995)), *thresholds, 1e-3)
    edges = np.linspace(0, max_value, 41)
    counts = {
        style: np.histogram(np.minimum(values, max_value), edges)[0]
        for style, values in [("all", margins), ("wrong", margins[disagrees])]
    }
    max_height = 1.05 * counts["all"].max()
    plot = _Plot("Margin", max_value, "Rows", max_height)
    for style, heights in counts.items():
        for left, height in zip(edges, heights, strict=False):
            top = plot.scale_y(height)
            box = f'x="{plot.scale_x(left)}" y="{top}" width="8.7" height="{_BOTTOM - top:.1f}"'
            plot.elements.append(f'<rect class="{style}" {box}/>')
    for threshold in thresholds:
        plot.add_line([threshold] * 2, [0, max_height], "threshold")
    return plot.render_svg("Distribution of margins")


def _compute_ticks(max_value: float) -> list[float]:
    """Return at most seven axis ticks from 0 to `max_value`, spaced by 1, 2 or 5 times a power of ten."""
    scale = 10 ** np.floor(np.log10(max_value / 5))
    step = next(size * scale for size in (1, 2, 5, 10) if max_value / (size * scale) <= 6)
    return [round(float(tick), 10) for tick in np.arange(0, max_value * 1.0001, step)]
