"""An in-process `Measurer` for the calibration pipeline, whose reference is a function."""

from deployments.cascade.calibration.pipeline.inputs import (
    CalibrationOptions,
    FeatureResult,
    InputRow,
    PromptResult,
    TaskContext,
)
from deployments.cascade.calibration.pipeline.learning import LearningPipeline
from deployments.common.errors import ServiceError
from deployments.schemas.verification.certificate import FeatureModel
from deployments.schemas.verification.fingerprint import Fingerprint, ModelFingerprint
from deployments.schemas.verification.messages import ENDPOINT, LabelPrediction, Prompt

_BATCH_SIZE = 16
_MODEL = ModelFingerprint(
    weights="w", tokenizer="", quantization="none", dtype=ENDPOINT, template="t", answer_ids=[], probes=[]
)


class FakeMeasurer:
    """`answer(text)` returns a label or a `ServiceError`. `stand_in(text)` returns a `LabelPrediction`.

    `embed(text)` returns a vector or a `ServiceError`. `calls` has the text of each call to the reference.
    """

    def __init__(self, answer, labels=None, stand_in=None, embed=None):
        self.answer = answer
        self.labels = labels
        self.stand_in = stand_in
        self.embed = embed
        self.endpoint = "url-1"
        self.snapshot = "model-a"
        self.calls = []

    def get_fingerprint(self, snapshot):
        reference = _MODEL.model_copy(update={"endpoint": self.endpoint, "snapshot": snapshot})
        return Fingerprint(stand_in=_MODEL if self.stand_in else None, reference=reference)

    def get_context(self):
        models = {"reference": {"model": "big", "device": ENDPOINT}, "stand_in": {"model": "small", "device": "cpu"}}
        answer_tokens = None if self.labels else {"YES": "yes", "NO": "no"}
        return TaskContext("task", self.labels, None, answer_tokens, 0.02, self.get_fingerprint(None), models)

    def measure_prompts(self, prompts, role):
        predict = self._call_reference if role == "reference" else self.stand_in
        for start in range(0, len(prompts), _BATCH_SIZE):
            predictions = [predict(prompt.text) for prompt in prompts[start : start + _BATCH_SIZE]]
            yield [PromptResult(prediction, 0.05, self.get_fingerprint(self.snapshot)) for prediction in predictions]

    def measure_features(self, texts, model_name):
        model = FeatureModel(max_length=8, probe=[1.0])
        vectors = map(self.embed, texts)
        yield [vector if isinstance(vector, ServiceError) else FeatureResult(vector, 0.01, model) for vector in vectors]

    def _call_reference(self, text):
        self.calls.append(text)
        answer = self.answer(text)
        if isinstance(answer, ServiceError):
            return LabelPrediction(error=answer, call_count=1)
        return LabelPrediction(answer, call_count=1)


def create_rows(texts, precomputed_answer=lambda text: None):
    return [
        InputRow(line, Prompt(inputs=text), precomputed_answer=precomputed_answer(text))
        for line, text in enumerate(texts, 1)
    ]


def create_pipeline(measurer, rows, output_directory, **options):
    options = CalibrationOptions(retry_delays_s=(0, 0), **options)
    return LearningPipeline(measurer.get_context(), rows, measurer, options, output_directory / "answers.jsonl")
