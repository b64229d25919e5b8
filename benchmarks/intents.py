"""Run Banking77 and CLINC150 against a loopback endpoint that answers with each data set's labels. Starts Ray."""

import random

import numpy as np

from benchmarks.support import cascade_peers
from benchmarks.support.arguments import build_parser
from benchmarks.support.data import read_csv
from benchmarks.support.labeled_service import LabeledService, start_labeled_service
from benchmarks.support.verdicts import report_held_out

CALIBRATION_ROW_COUNTS = {"banking77": 10_000, "clinc150": 15_000}  # the other rows are held out


def main() -> None:
    parser = build_parser(__doc__, has_url=False)
    parser.add_argument("--peers", action="store_true", help="needs jevstiller, bargain and tracer-llm")
    names = list(CALIBRATION_ROW_COUNTS)
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    options = parser.parse_args()
    with start_labeled_service() as service:
        for name in options.only:
            rows = read_csv(options.data / name / "rows.csv")
            service.answers |= {row["text"]: row["intent"] for row in rows}
            texts = [row["text"] for row in rows]
            labels = sorted({row["intent"] for row in rows})
            calibration_count = CALIBRATION_ROW_COUNTS[name]
            held_out = texts[calibration_count:]
            service.calibrate_and_load(name, texts[:calibration_count], labels)
            initial_call_count = len(service.endpoint.answered)
            report_held_out(service.verify_texts(name, held_out), [service.answers[text] for text in held_out])
            call_count = len(service.endpoint.answered) - initial_call_count
            print(f"Never reached the endpoint: {1 - call_count / len(held_out):.1%}")
            if name == "clinc150":
                out_of_scope = [row["text"] for row in read_csv(options.data / name / "out_of_scope.csv")]
                # No label fits these rows, so the endpoint answers at random.
                service.answers |= {text: random.Random(text).choice(labels) for text in out_of_scope}
                _measure_drift(service, name, held_out, out_of_scope)
            if options.peers:
                batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
                vectors = [service.cluster.post("/embed", {"inputs": batch}) for batch in batches]
                label_indices = np.array([labels.index(service.answers[text]) for text in texts])
                cascade_peers.evaluate_peers(
                    np.concatenate(vectors, dtype=np.float32), label_indices, calibration_count
                )


def _measure_drift(service: LabeledService, task: str, in_scope: list[str], out_of_scope: list[str]) -> None:
    """Verify a stream that is 20% out of scope. Print how many of those rows escalate, and when the alarm fires."""
    texts = in_scope[: 4 * len(out_of_scope)] + out_of_scope
    random.Random(0).shuffle(texts)
    verdicts = service.verify_texts(task, texts)
    out_of_scope_set = set(out_of_scope)
    escalated_count = sum(verdict["escalate"] for verdict in verdicts if verdict["text"] in out_of_scope_set)
    alarm_index = next((index for index, verdict in enumerate(verdicts) if verdict["reason"] == "drift"), None)
    print(f"A fifth out of scope: {escalated_count} of those {len(out_of_scope)} escalated")
    print("No alarm" if alarm_index is None else f"The alarm came after row {alarm_index}")
    report_held_out(verdicts, [service.answers[text] for text in texts])


if __name__ == "__main__":
    main()
