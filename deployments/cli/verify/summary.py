"""The counts that `appellate verify` reports."""

from collections import Counter
from dataclasses import dataclass, field

from deployments.cli.verify.journal import Result
from deployments.cli.verify.migration import IMPORTED_RESULTS
from deployments.cli.verify.sender import AUDIT_CALLS, ESCALATION_CALLS, FAILED_CALLS, UNREPORTED_REQUESTS

_MAX_LISTED_LINES = 10


@dataclass
class RowCounts:
    stand_in_count: int = 0
    reference_count: int = 0
    error_count: int = 0
    first_error_lines: list[int] = field(default_factory=list)

    def add_result(self, line: int, result: Result) -> None:
        if "error" in result:
            self.error_count += 1
            if len(self.first_error_lines) < _MAX_LISTED_LINES:
                self.first_error_lines.append(line)
        elif result["escalate"]:
            self.reference_count += 1
        else:
            self.stand_in_count += 1

    def describe_decisions(self) -> str:
        return f"{self.stand_in_count:,} rows decided by a stand-in, {self.reference_count:,} by the reference"

    def describe_errors(self) -> str:
        subject = "1 row has" if self.error_count == 1 else f"{self.error_count:,} rows have"
        lines = ", ".join(map(str, self.first_error_lines))
        ellipsis = ", ..." if self.error_count > len(self.first_error_lines) else ""
        return f"{subject} an error and no decision: line {lines}{ellipsis}"


def describe_reference_calls(counters: Counter[str]) -> str:
    call_count = counters[ESCALATION_CALLS] + counters[AUDIT_CALLS] + counters[FAILED_CALLS]
    description = (
        f"Reference calls: {call_count:,}, counting retries and any resumed runs: "
        f"{counters[ESCALATION_CALLS]:,} for escalated rows, {counters[AUDIT_CALLS]:,} for audits of stand-in "
        f"decisions, and {counters[FAILED_CALLS]:,} in attempts that failed."
    )
    if counters[UNREPORTED_REQUESTS]:
        description += f" Not counted: any calls for {counters[UNREPORTED_REQUESTS]:,} batches that got no results."
    if counters[IMPORTED_RESULTS]:
        description += f" Not counted: the calls for {counters[IMPORTED_RESULTS]:,} rows from a .partial file."
    return description
