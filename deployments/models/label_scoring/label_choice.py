"""Selects a label by greedy decoding constrained to the labels' tokens. Only a branch point needs a forward pass."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy.special import log_softmax, logsumexp

from deployments.common.errors import BadRequestError
from deployments.engine.tokenizer import TextTokenizer
from deployments.schemas.verification.messages import LabelPrediction

_MAX_LABEL_TOKENS = 400


def tokenize_labels(tokenizer: TextTokenizer, labels: Sequence[str]) -> list[list[int]]:
    """Return each label's token ids followed by EOS, which distinguishes a label from a longer one that extends it.

    Raise BadRequestError if a label has no tokens, an unknown token, or the same tokens as another label.
    """
    eos_token_id = tokenizer.hf_tokenizer.eos_token_id or 0
    label_ids: list[list[int]] = []
    for label, text_ids in zip(labels, tokenizer.encode_untrusted(labels, _MAX_LABEL_TOKENS), strict=True):
        token_ids = [*text_ids, eos_token_id]
        if not text_ids or tokenizer.hf_tokenizer.unk_token_id in text_ids or token_ids in label_ids:
            raise BadRequestError(f"labels: this model cannot write {label!r}, or tokenizes it as another label")
        tokenizer.check_embeddable(token_ids, "a label")
        label_ids.append(token_ids)
    return label_ids


class LabelDecoder:
    """The decoding state of one prompt.

    While `candidate_ids` is not empty, compute their logits after `prefix_ids` and call `select_token`.
    """

    def __init__(self, labels: Sequence[str], label_ids: list[list[int]]) -> None:
        self._labels = labels
        self._label_ids = label_ids
        self._remaining_labels = list(range(len(labels)))  # the indices of the labels that start with `prefix_ids`
        self._position = 0
        self._log_probabilities = np.zeros(len(labels))
        self.candidate_ids: list[int] = []
        self._advance_to_branch_point()

    @property
    def prefix_ids(self) -> list[int]:
        """The tokens decoded so far."""
        return self._label_ids[self._remaining_labels[0]][: self._position]

    def select_token(self, logits: np.ndarray) -> None:
        """Advance the decoding by the token of `candidate_ids` with the highest logit, and update the probabilities.

        A non-finite logit ends the decoding with no label.
        """
        logits = logits[: len(self.candidate_ids)].astype(float)
        if not np.isfinite(logits).all():
            self._remaining_labels = []
            self.candidate_ids = []
            return
        candidate_indices = np.searchsorted(self.candidate_ids, self._get_next_token_ids())
        is_selected = candidate_indices == logits.argmax()
        # An unselected token's labels are not decoded further, so they divide its probability equally.
        label_counts = np.where(is_selected, 1, np.bincount(candidate_indices)[candidate_indices])
        self._log_probabilities[self._remaining_labels] += log_softmax(logits)[candidate_indices] - np.log(label_counts)
        self._remaining_labels = list(compress(self._remaining_labels, is_selected))
        self._advance_to_branch_point()

    def get_prediction(self) -> LabelPrediction:
        """Return the decoded label, with its log odds against all the other labels as the margin.

        After non-finite logits, the prediction has no decision.
        """
        if not self._remaining_labels:
            return LabelPrediction()
        label_index = self._remaining_labels[0]
        other_log_probability = logsumexp(np.delete(self._log_probabilities, label_index))
        margin = max(float(self._log_probabilities[label_index] - other_log_probability), 0)
        return LabelPrediction(self._labels[label_index], margin, np.exp(self._log_probabilities).tolist())

    def _get_next_token_ids(self) -> list[int]:
        """Return each remaining label's token at the current position."""
        return [self._label_ids[label_index][self._position] for label_index in self._remaining_labels]

    def _advance_to_branch_point(self) -> None:
        """Skip the tokens that all remaining labels share, and set `candidate_ids` to those at which they differ."""
        self.candidate_ids = []
        while len(self._remaining_labels) > 1:
            self.candidate_ids = sorted(set(self._get_next_token_ids()))
            if len(self.candidate_ids) > 1:
                return
            self._position += 1
