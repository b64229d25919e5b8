"""Measure the default recall of a rare YES label, made from Banking77's fraud intents. Starts Ray."""

import random

from benchmarks.support.arguments import build_parser
from benchmarks.support.data import read_csv
from benchmarks.support.labeled_service import start_labeled_service
from benchmarks.support.verdicts import report_held_out

FRAUD_INTENTS = ["compromised_card", "card_payment_not_recognised"]


def main() -> None:
    parser = build_parser(__doc__, has_url=False)
    parser.add_argument("--intents", nargs="+", default=FRAUD_INTENTS, help="the intents that count as YES")
    parser.add_argument("--rows", type=int, default=6000, help="calibration rows; the others are held out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one shuffle and run for each")
    options = parser.parse_args()
    rows = read_csv(options.data / "banking77" / "rows.csv")
    with start_labeled_service() as service:
        service.answers |= {row["text"]: "YES" if row["intent"] in options.intents else "NO" for row in rows}
        for seed in options.seeds:
            texts = random.Random(seed).sample(list(service.answers), len(service.answers))
            held_out = texts[options.rows :]
            service.calibrate_and_load(f"fraud-{seed}", texts[: options.rows], labels=None)
            verdicts = service.verify_texts(f"fraud-{seed}", held_out)
            report_held_out(verdicts, [service.answers[text] for text in held_out])
            positives = [verdict for verdict in verdicts if service.answers[verdict["text"]] == "YES"]
            true_positive_count = sum(verdict["decision"] == "YES" for verdict in positives)
            recall = true_positive_count / len(positives)
            print(
                f"Detected {true_positive_count} of {len(positives)} YES rows ({recall:.1%}), "
                f"which are {len(positives) / len(verdicts):.1%} of the held-out rows"
            )


if __name__ == "__main__":
    main()
