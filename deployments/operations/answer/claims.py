"""Checks one sentence of an answer against the documents that it was generated from."""

import asyncio
import math

from deployments.common.errors import ContextLengthError, UnavailableError, UnencodableTextError
from deployments.config.application import AnswerConfig
from deployments.operations.answer.passages import Window, extract_stems, select_similar_windows
from deployments.operations.answer.sentences import split_sentences
from deployments.operations.classification import Classification
from deployments.operations.reranking import Reranking
from deployments.operations.verification import Verification
from deployments.schemas.answer import Claim
from deployments.schemas.classification import ClassifyRequest
from deployments.schemas.reranking import RerankRequest
from deployments.schemas.verification.messages import Prompt, Verdict

_MAX_RANKED_WINDOWS = 32
_MAX_QUERY_CHARACTERS = 300  # of a sentence that is used as the reranker's query
_NLI_PREMISE_SENTENCES = 3
_NLI_WEIGHT = 1 / 3  # an NLI model's logits are about three times as large as a small language model's
# An endpoint reports confidence 1, and a large model nearly that. Unclipped, their logit would outweigh any NLI score.
_MAX_VERIFIER_LOGIT = 2.5


class ClaimChecker:
    def __init__(
        self, config: AnswerConfig, reranking: Reranking, verification: Verification, nli: Classification | None
    ) -> None:
        self._config = config
        self._reranking = reranking
        self._verification = verification
        self._nli = nli

    async def check_claim(
        self, sentence: str, windows: list[Window], alpha: float | None, is_truncated: bool = False
    ) -> Claim:
        """Verify `sentence` against the most relevant passage in `windows`. A sentence fragment gets no verdict."""
        candidates = await asyncio.to_thread(select_similar_windows, sentence, windows, _MAX_RANKED_WINDOWS)
        order = await self._rank_texts(sentence, [window.text for window in candidates])
        ranked_windows = [candidates[index] for index in order]
        source = ranked_windows[0].document_index
        claim = Claim(text=sentence, source=source, supported=False, passage=None, confidence=None, verdict=None)
        if is_truncated or sentence.endswith(":") or len(extract_stems(sentence)) < 2:
            return claim

        source_windows = [window for window in ranked_windows if window.document_index == source]
        passage, verdict = await self._verify_passage(source_windows[: self._config.windows_checked], sentence, alpha)
        if verdict is None:
            return claim
        confidence = await self._compute_confidence(passage, sentence, verdict, alpha)
        return {
            **claim,
            "supported": verdict["decision"] == "YES" and confidence >= self._config.min_confidence,
            "passage": " ".join(passage),
            "confidence": confidence,
            "verdict": verdict,
        }

    async def _verify_passage(
        self, windows: list[Window], sentence: str, alpha: float | None
    ) -> tuple[list[str], Verdict | None]:
        """Join `windows` into a passage, and return its sentences and the verdict on whether it supports `sentence`.

        The passage is halved until the verifier accepts the prompt. Return `([], None)` if it never does.
        """
        passage = list(dict.fromkeys(part for window in windows for part in split_sentences(window.text)))
        while passage:
            if verdict := await self._request_verdict(" ".join(passage), sentence, alpha):
                return passage, verdict
            passage = passage[: len(passage) // 2]
        return [], None

    async def _compute_confidence(
        self, passage: list[str], sentence: str, verdict: Verdict, alpha: float | None
    ) -> float:
        """Return the probability that `passage` supports `sentence`: the sigmoid of the mean of two logits.

        One is the verdict's. The other comes from a second check on the most relevant sentences, by the NLI model or
        else the verifier, because a small model often answers YES for a passage that only shares the topic.
        """
        ranked_sentences = [passage[index] for index in await self._rank_texts(sentence, passage)]
        verifier_logit = _compute_yes_logit(verdict)
        if self._nli:
            verifier_logit = max(-_MAX_VERIFIER_LOGIT, min(verifier_logit, _MAX_VERIFIER_LOGIT))
            premise = " ".join(ranked_sentences[:_NLI_PREMISE_SENTENCES])
            second_logit = await self._compute_entailment_logit(self._nli, premise, sentence)
        else:
            second_verdict = await self._request_verdict(ranked_sentences[0], sentence, alpha)
            second_logit = _compute_yes_logit(second_verdict or verdict)
        return 1 / (1 + math.exp(-(verifier_logit + second_logit) / 2))

    async def _rank_texts(self, sentence: str, texts: list[str]) -> list[int]:
        """Return the indices of `texts` by relevance to `sentence`, or in input order if it cannot be tokenized."""
        if len(texts) == 1:
            return [0]
        request = RerankRequest(query=sentence[:_MAX_QUERY_CHARACTERS], documents=texts, model=self._config.reranker)
        try:
            result = await self._reranking.rerank(request)
        except UnencodableTextError:
            return list(range(len(texts)))
        return [item["index"] for item in result.rank_documents()]

    async def _request_verdict(self, source: str, sentence: str, alpha: float | None) -> Verdict | None:
        """Return the verdict on whether `source` supports `sentence`, or None if they are too long or unencodable."""
        prompt = Prompt(task=self._config.task, fields={"source": source, "sentence": sentence}, alpha=alpha)
        try:
            return (await self._verification.verify_prompts([prompt], self._config.verifier))[0]
        except (ContextLengthError, UnencodableTextError):
            return None

    async def _compute_entailment_logit(self, nli: Classification, premise: str, hypothesis: str) -> float:
        """Return the NLI model's entailment logit minus its contradiction logit, scaled by `_NLI_WEIGHT`."""
        request = ClassifyRequest(inputs=[[premise, hypothesis]], model=self._config.nli, raw_scores=True)
        result = await nli.classify(request)
        logits = dict(zip(map(str.lower, result.labels), result.scores[0], strict=True))
        if not {"entailment", "contradiction"} <= logits.keys():
            raise UnavailableError(f"answer.nli: {self._config.nli} lacks the labels entailment and contradiction")
        return _NLI_WEIGHT * (logits["entailment"] - logits["contradiction"])


def _compute_yes_logit(verdict: Verdict) -> float:
    """Return the log odds of YES that the verdict's decision and confidence imply."""
    confidence = min(verdict["confidence"], 1 - 1e-12)
    logit = math.log(confidence / (1 - confidence))
    return logit if verdict["decision"] == "YES" else -logit
