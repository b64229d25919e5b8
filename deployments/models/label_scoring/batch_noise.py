"""Estimates how much batching can change a prompt's margin from its value in a batch of one.

Rounding to 16 or 8 bits amplifies the low-order differences that batching causes, and LLM.int8 selects its outlier
columns across the batch. A prompt whose margin is within the tolerance of zero or of its threshold is rerun unbatched.
"""

from deployments.config.models.verifier import LabelScorerConfig
from deployments.schemas.verification.messages import LabelPrediction, MarginThresholds

# All tolerances are in logits.
_NEGLIGIBLE_TOLERANCE = 1e-3  # batching changes a float32 margin by about 1e-5
_MIN_TOLERANCE_BY_DTYPE = {"float16": 0.1, "bfloat16": 0.5}
_MIN_EIGHT_BIT_TOLERANCE = 0.6
_SAFETY_FACTOR = 3  # multiplies the largest observed change


class BatchNoise:
    """Holds `tolerance`: an estimated bound on how much batching changes a prompt's logit margin."""

    def __init__(self, config: LabelScorerConfig, has_integer_layers: bool) -> None:
        self._may_be_batch_invariant = has_integer_layers  # integer matrix products are exact
        self.tolerance = _MIN_TOLERANCE_BY_DTYPE.get(config.dtype or "", _NEGLIGIBLE_TOLERANCE)
        if config.quantization in ("int8", "w8a8", "w7a8"):
            self.tolerance = max(self.tolerance, _MIN_EIGHT_BIT_TOLERANCE)

    @property
    def is_negligible(self) -> bool:
        return self.tolerance <= _NEGLIGIBLE_TOLERANCE

    def calibrate_tolerance(self, unbatched: list[LabelPrediction], batched: list[LabelPrediction]) -> None:
        """Set `tolerance` from unbatched and batched predictions for the same test prompts.

        It can fall below its initial value only for a model with integer layers whose predictions show no change.
        """
        min_tolerance = self.tolerance
        if self._may_be_batch_invariant:
            self.tolerance = _NEGLIGIBLE_TOLERANCE
        for unbatched_prediction, batched_prediction in zip(unbatched, batched, strict=True):
            self.update_tolerance(unbatched_prediction, batched_prediction)
        if not self.is_negligible:
            self.tolerance = max(self.tolerance, min_tolerance)

    def update_tolerance(self, unbatched: LabelPrediction, batched: LabelPrediction) -> None:
        """Raise `tolerance`, if necessary, to cover the change in logit margin between two predictions of a prompt."""
        if not (unbatched.decision and batched.decision):
            return
        if unbatched.decision == batched.decision:
            margin_change = abs(unbatched.margin - batched.margin)
        else:
            margin_change = unbatched.margin + batched.margin  # the signed margin crossed zero
        self.tolerance = max(self.tolerance, _SAFETY_FACTOR * margin_change)

    def needs_unbatched_rerun(self, prediction: LabelPrediction, thresholds: MarginThresholds) -> bool:
        """Return whether batching could have changed the predicted label or the result of its threshold comparison.

        That is so if the logit margin is within `tolerance` of zero or of the label's entry in `thresholds`.
        """
        threshold = thresholds.get(prediction.decision or "") or 0
        return prediction.margin < self.tolerance or abs(prediction.margin - threshold) < self.tolerance
