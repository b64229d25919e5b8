"""Count CLINC150's out-of-scope requests that escalate without an audit alarm, at alpha 5%. Starts Ray."""

from benchmarks.support.arguments import build_parser
from benchmarks.support.data import read_csv
from benchmarks.support.labeled_service import start_labeled_service
from benchmarks.support.verdicts import report_held_out

COLUMNS = ["domain", "intent"]  # 10 and 150 labels


def main() -> None:
    parser = build_parser(__doc__, has_url=False)
    parser.add_argument("--columns", nargs="+", default=COLUMNS, choices=COLUMNS, help="one task for each")
    parser.add_argument("--rows", type=int, default=15_000, help="calibration rows")
    parser.add_argument("--held-out", type=int, default=5000, help="in-scope rows to verify")
    options = parser.parse_args()
    rows = read_csv(options.data / "clinc150" / "rows.csv")
    texts = [row["text"] for row in rows]
    held_out = texts[options.rows :][: options.held_out]
    out_of_scope = [row["text"] for row in read_csv(options.data / "clinc150" / "out_of_scope.csv")]
    with start_labeled_service(audit_rate=0) as service:  # an alarm would escalate everything
        for column in options.columns:
            labels = sorted({row[column] for row in rows})
            service.answers |= dict.fromkeys(out_of_scope, labels[0]) | {row["text"]: row[column] for row in rows}
            service.calibrate_and_load(column, texts[: options.rows], labels)
            verdicts = service.verify_texts(column, held_out)
            report_held_out(verdicts, [service.answers[text] for text in held_out])
            novel_count = sum(verdict["reason"] == "novel_input" for verdict in verdicts)
            print(f"In-scope rows that the gate escalated: {novel_count} ({novel_count / len(verdicts):.1%})")
            escalated_count = sum(verdict["escalate"] for verdict in service.verify_texts(column, out_of_scope))
            share = escalated_count / len(out_of_scope)
            print(f"Out-of-scope rows that escalated: {escalated_count} of {len(out_of_scope)} ({share:.1%})")


if __name__ == "__main__":
    main()
