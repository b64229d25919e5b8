"""The answerer and its claim checker, with rule-based fake models."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.common.errors import ContextLengthError, UnavailableError
from deployments.config.application import AnswerConfig
from deployments.config.base import ModelConfig
from deployments.operations.answer.answerer import Answerer
from deployments.operations.answer.claims import ClaimChecker
from deployments.operations.answer.passages import extract_stems
from deployments.schemas.answer import AnswerRequest
from deployments.schemas.reranking import RerankResult
from tests.support.fakes import build_registry

CONFIG = AnswerConfig(prompt="{sources} {query}")
DOCUMENTS = ["Bananas are yellow.", "The tower opened in 1889. The tower is 330 metres tall."]


@dataclass
class FakeModels:
    """The reranker counts shared stems, the generator returns `text`, and the verifier always decides YES."""

    text: str
    finish_reason: str = "stop"
    confidence: float = 0.9
    entailment_logit: float | None = None  # None: no NLI model is configured
    max_source_length: int = 999
    nli_labels: tuple = ("contradiction", "entailment")
    prompts: list = field(default_factory=list)

    async def rerank(self, request):
        overlaps = [len(extract_stems(request.query) & extract_stems(document)) for document in request.documents]
        return RerankResult(np.array(overlaps) * 4.0 - 6, 0, [])

    async def complete(self, request):
        self.prompts.append(request.messages[0].content)
        return {"choices": [{"message": {"content": self.text}, "finish_reason": self.finish_reason}]}

    async def verify_prompts(self, prompts, _model):
        if len(prompts[0].fields["source"]) > self.max_source_length:
            raise ContextLengthError("the prompt")
        return [{"decision": "YES", "confidence": self.confidence}]

    async def classify(self, _request):
        return SimpleNamespace(labels=self.nli_labels, scores=[[0, self.entailment_logit]])


async def request_answer(models, query="How tall is the tower?"):
    model_configs = {kind: ModelConfig(kind=kind) for kind in ("generator", "verifier")}
    checker = ClaimChecker(CONFIG, models, models, None if models.entailment_logit is None else models)
    answerer = Answerer(CONFIG, build_registry(model_configs, {}), models, models, checker)
    return await answerer.answer_query(AnswerRequest(query=query, documents=DOCUMENTS))


async def request_claims(text, **options):
    return (await request_answer(FakeModels(text, **options)))["claims"]


async def test_prompt_and_claim_use_only_relevant_documents():
    models = FakeModels("It is 330 metres tall.")
    [claim] = (await request_answer(models))["claims"]
    assert "Bananas" not in models.prompts[0]
    assert DOCUMENTS[1] in models.prompts[0]
    assert (claim["source"], claim["passage"], claim["supported"]) == (1, DOCUMENTS[1], True)
    assert claim["confidence"] == pytest.approx(0.9)


async def test_generation_is_skipped_without_relevant_document():
    models = FakeModels("")
    assert (await request_answer(models, "Who won?"))["finish_reason"] == "no_relevant_document"
    assert not models.prompts


@pytest.mark.parametrize(
    ("confidence", "entailment_logit", "expected"), [(0.55, None, False), (0.9, -6, False), (0.55, 6, True)]
)
async def test_support_combines_verifier_and_nli(confidence, entailment_logit, expected):
    [claim] = await request_claims("It is 330 metres tall.", confidence=confidence, entailment_logit=entailment_logit)
    assert claim["supported"] == expected


@pytest.mark.parametrize("confidence", [1.0, 0.99999], ids=["endpoint", "large_model"])
@pytest.mark.parametrize(("entailment_logit", "expected"), [(-6, False), (0, True), (6, True)])
async def test_nli_check_counts_when_verifier_is_certain(confidence, entailment_logit, expected):
    [claim] = await request_claims("It is 330 metres tall.", confidence=confidence, entailment_logit=entailment_logit)
    assert claim["supported"] == expected


@pytest.mark.parametrize(
    ("text", "finish_reason", "expected"),
    [
        ("It is tall. It is 330", "length", [True, False]),
        ("It is tall. It weighs 7.", "length", [True, False]),
        ("It is tall. It is old.", "length", [True, True]),
        ("The answer is:\nTall.\nIt is tall", "stop", [False, False, True]),
    ],
)
async def test_sentence_fragment_is_not_verified(text, finish_reason, expected):
    claims = await request_claims(text, finish_reason=finish_reason)
    assert [claim["verdict"] is not None for claim in claims] == expected
    assert [claim["supported"] for claim in claims] == expected


@pytest.mark.parametrize(("max_source_length", "expected"), [(30, "The tower opened in 1889."), (5, None)])
async def test_passage_is_halved_to_fit_verifier_context(max_source_length, expected):
    [claim] = await request_claims("It opened in 1889.", max_source_length=max_source_length)
    assert claim["passage"] == expected


async def test_classifier_without_nli_labels_is_rejected():
    with pytest.raises(UnavailableError, match="entailment and contradiction"):
        await request_claims("It is tall.", entailment_logit=1, nli_labels=("bad", "good"))
