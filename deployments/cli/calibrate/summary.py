"""Writes a calibration's files, and prints their summary with the verdict first."""

from pathlib import Path

from deployments.cascade.calibration.calibrate import build_advice
from deployments.cascade.calibration.report.assessment import Assessment
from deployments.cascade.calibration.report.render import render_report
from deployments.cascade.calibration.result import CalibrationResult
from deployments.cascade.calibration.run import Run
from deployments.cascade.stats.chain import Candidate
from deployments.schemas.verification.certificate import CERTIFICATE_FILE, WEIGHTS_FILE
from deployments.tables.writing import write_atomically

_MAX_PRINTED_LABELS = 8
_MAX_PRINTED_LINES = 10


def write_results(
    result: CalibrationResult, run: Run | None, output_directory: Path, keep_certificate: bool = True
) -> None:
    """Write the report and, if `keep_certificate`, the certificate and its weights. Print a summary."""
    advice = {alpha: build_advice(result, alpha) for alpha in result.outcomes}
    report_path = output_directory / "report.html"
    write_atomically(report_path, render_report(result, run, advice).encode())
    if keep_certificate:
        if result.weights:
            write_atomically(output_directory / WEIGHTS_FILE, result.weights)
        content = result.certificate.model_dump_json(indent=2, exclude_unset=True) + "\n"
        write_atomically(output_directory / CERTIFICATE_FILE, content.encode())
    _print_summary(result, run, advice)
    if not keep_certificate:
        print(f"\nWrote {report_path}, and no certificate. One that is in force stays so.")
        return
    print(f"\nWrote certificate {result.certificate.id} to {output_directory / CERTIFICATE_FILE}, and {report_path}.")
    if not run:
        print("The records carry no fingerprint: to serve it, list that id under accept_unfingerprinted.")


def print_estimate(
    candidate: Candidate | None, run: Run, alpha: float, sample_size: int, row_count: int, unanswered_count: int
) -> None:
    """Print a dry run's estimate. `candidate` is the cheapest one that is expected to pass at `alpha`."""
    verdict = "This saves nothing"
    if candidate:
        call_reduction = 1 / max(1 - candidate.coverage * (1 - run.audit_rate), 1e-3)
        benefit = f"{1 / candidate.cost:.1f}× faster"
        if run.has_endpoint:
            benefit = f"{call_reduction:.1f}× fewer calls to the endpoint"
        verdict = f"About {benefit}, {candidate.coverage:.0%} served, at most {100 * alpha:g}% differ"
    print(f"{verdict}, judging by {sample_size:,} rows. A stand-in that learns from more rows usually serves more.")
    stand_ins_s = sum(run.seconds_per_row.values()) - run.seconds_per_row["reference"]
    minutes = (unanswered_count * run.seconds_per_row["reference"] + row_count * stand_ins_s) / 60
    print(
        f"The whole run asks the reference about {unanswered_count:,} more rows, and takes about {minutes:.1f} minutes."
    )
    print("Wrote no certificate. With --learn and the same --out, the whole run uses these answers again.")


def _print_summary(result: CalibrationResult, run: Run | None, advice: dict[float, list[str]]) -> None:
    primary = Assessment.from_primary_alpha(result, run)
    verdict = primary.format_verdict()
    print(f"{verdict[0].upper()}{verdict[1:]}.")
    notes = [*primary.format_miss_rate_notes(), *result.remarks, primary.format_label_shares()]
    print(*notes, *filter(None, [primary.format_accuracy()]), "", sep="\n")
    for alpha in result.outcomes:
        level = Assessment(result, run, alpha)
        level_verdict = level.format_verdict(include_payback=False)
        stages = ", ".join(f"{stage} {share:.0%}" for stage, share in level.stage_shares.items() if share)
        print(f"alpha {alpha:g}: {level_verdict} ({stages})" if stages else f"alpha {alpha:g}: {level_verdict}")
        for line in advice[alpha]:
            print(f"  {line}")
    if primary.coverage:
        _print_label_statistics(primary)


def _print_label_statistics(assessment: Assessment) -> None:
    all_statistics = sorted(assessment.compute_label_statistics(), key=lambda item: -item.disagreement_count)
    printed_statistics = all_statistics[:_MAX_PRINTED_LABELS]
    width = max(len(statistics.label) for statistics in printed_statistics)
    print(f"\nOn {len(assessment.rows):,} rows that trained no stand-in, at alpha {assessment.alpha:g}:")
    for statistics in printed_statistics:
        served = f"{statistics.served_count:5,} served, {statistics.disagreement_count:,} differ"
        print(f"  {statistics.label:{width}}  {served}; {statistics.miss_count:,} of {statistics.row_count:,} missed")
    if len(all_statistics) > len(printed_statistics):
        print(f"  The report has all {len(all_statistics)} labels.")
    if lines := [str(disagreement.line) for disagreement in assessment.list_disagreements()[:_MAX_PRINTED_LINES]]:
        print(f"Rows to look at, where a confident stand-in differs: line {', '.join(lines)}")
