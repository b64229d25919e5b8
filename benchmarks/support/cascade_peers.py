"""Run other cascade libraries on Appellate's embeddings and the same answers, at alpha 5% and 90% confidence.

jevstiller and BARGAIN bound the disagreement rate among all requests; Appellate bounds it among served requests.
For an equivalent guarantee, each library gets an error budget of 5% of the share that it serves.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.support.data import write_jsonl

ALPHA = 0.05
DELTA = 0.10
# Each of these tracer-llm models takes minutes to fit with this many labels.
_SLOW_TRACER_CANDIDATES = ("gbt", "xgb", "rf", "et", "dt", "mlp_2h", "sgd_log")


def evaluate_peers(vectors: np.ndarray, answers: np.ndarray, calibration_count: int) -> None:
    """Calibrate each library on the first `calibration_count` rows, and print its results on the other rows."""
    from jevstiller import Config
    from jevstiller._calibrate import fit_policy, threshold_grid
    from jevstiller._ood import KnnOOD
    from jevstiller._student import LinearStudent

    config = Config()
    label_count = answers.max() + 1
    train_count = round(calibration_count * (1 - config.calib_fraction))
    student = LinearStudent(vectors.shape[1], label_count)
    ood_detector = KnnOOD(config.ood_k)
    targets = np.eye(label_count)[answers[:train_count]]
    student.fit(vectors[:train_count], targets, config.student_epochs, l2=config.student_l2)
    ood_detector.fit(vectors[:train_count], config.ood_max_ref, y=answers[:train_count])

    probabilities = student.predict_proba(vectors[train_count:])
    ood_scores = ood_detector.score(vectors[train_count:])
    ood_threshold = ood_detector.threshold(config.ood_quantile)
    confidences = probabilities.max(1)
    is_correct = probabilities.argmax(1) == answers[train_count:]
    validation = slice(calibration_count - train_count)
    held_out = slice(calibration_count - train_count, None)

    def run_jevstiller(error_budget):
        """Return the mask of held-out rows that jevstiller serves."""
        columns = (confidences[validation], is_correct[validation], ood_scores[validation])
        policy = fit_policy(*columns, error_budget, DELTA, ood_threshold, threshold_grid(label_count))
        return policy.accepts(confidences[held_out], ood_scores[held_out])

    def run_bargain(error_budget):
        """Return the mask of held-out rows that BARGAIN serves with jevstiller's model. Sampled rows are not served."""
        from BARGAIN import BARGAIN_A, Oracle, Proxy

        proxy = Proxy(verbose=False, max_workers=1)
        oracle = Oracle(verbose=False, max_workers=1)
        proxy.proxy_func = lambda index: (1, confidences[held_out][index])
        oracle.oracle_func = lambda index, _: (bool(is_correct[held_out][index]), int(is_correct[held_out][index]))
        cascade = BARGAIN_A(proxy, oracle, 1 - error_budget, DELTA, verbose=False)
        indices = list(range(len(answers) - calibration_count))
        return ~np.array(cascade.process(indices, return_oracle_usage=True)[1])

    for name, run_peer in {"jevstiller": run_jevstiller, "bargain": run_bargain}.items():
        error_budget = ALPHA
        for _ in range(3):
            is_served = run_peer(error_budget)
            error_budget = max(ALPHA * is_served.mean(), 1e-3)
        _print_result(name, is_served, is_correct[held_out])
    _evaluate_tracer(vectors, answers, calibration_count)


def _evaluate_tracer(vectors: np.ndarray, answers: np.ndarray, calibration_count: int) -> None:
    import tracer

    with tempfile.TemporaryDirectory() as directory:
        traces_path = Path(directory) / "traces.jsonl"
        output_directory = Path(directory) / "fit"
        traces = [{"input": str(index), "teacher": str(answers[index])} for index in range(calibration_count)]
        write_jsonl(traces_path, traces)
        config = tracer.FitConfig(1 - ALPHA, (1 - ALPHA,), verbose=False, skip_candidates=_SLOW_TRACER_CANDIDATES)
        result = tracer.fit(traces_path, output_directory, vectors[:calibration_count], config)
        if not result.manifest.selected_method:
            print("tracer-llm: no method was certified")
            return
        predictions = tracer.load_router(output_directory).predict_batch(vectors[calibration_count:])
    is_correct = np.array(predictions["labels"]) == answers[calibration_count:].astype(str)
    _print_result("tracer-llm", np.array(predictions["handled"]), is_correct)


def _print_result(name: str, is_served: np.ndarray, is_correct: np.ndarray) -> None:
    disagreement_rate = (is_served & ~is_correct).sum() / max(is_served.sum(), 1)
    print(f"{name}: serves {is_served.mean():.1%}, of which {disagreement_rate:.1%} differ", flush=True)
