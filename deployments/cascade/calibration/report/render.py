"""A calibration as one self-contained HTML page. The page itself is `report.html.jinja`."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from deployments.cascade.calibration.report import charts
from deployments.cascade.calibration.report.assessment import Assessment
from deployments.cascade.calibration.result import CalibrationResult
from deployments.cascade.calibration.run import Run

_TEMPLATES = Environment(
    loader=PackageLoader(__name__.rpartition(".")[0], ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters |= {"count": "{:,.0f}".format, "share": "{:.1%}".format, "level": lambda alpha: f"{100 * alpha:g}%"}


def render_report(result: CalibrationResult, run: Run | None, advice: dict[float, list[str]]) -> str:
    return _TEMPLATES.get_template("report.html.jinja").render(
        result=result,
        run=run,
        calibration=result.certificate.model_dump()["calibration"],
        primary=Assessment.from_primary_alpha(result, run),
        levels=[Assessment(result, run, alpha) for alpha in result.outcomes],
        advice=advice,
        charts=charts,
    )
