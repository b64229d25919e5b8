import os

import pytest
import transformers as hf

from deployments.common.errors import BadRequestError
from deployments.config.models.classifier import ClassifierConfig
from deployments.models.classification import ClassificationModel
from deployments.schemas.classification import ClassifyRequest
from tests.support import checkpoints
from tests.support.checkpoints import make_mixed_texts, make_text
from tests.support.models.encoders import compute_pipeline_scores

PAIRS = [
    [make_text(9), make_text(4)],
    [make_text(300), make_text(5)],
    [make_text(5), make_text(300)],
    [make_text(200), make_text(220)],
    [make_text(220), make_text(200)],
    ["a", ""],
]


async def assert_matches_pipeline(model, path, inputs):
    """Assert that the scores of `inputs`, unbatched and batched, equal those of transformers' pipeline."""

    async def compute_scores(batch):
        result = await model.classify(ClassifyRequest(inputs=batch))
        return [{prediction["label"]: prediction["score"] for prediction in row} for row in result.rank_labels()]

    expected = [pytest.approx(scores, abs=1e-4) for scores in compute_pipeline_scores(path, inputs)]
    assert [(await compute_scores([item]))[0] for item in inputs] == expected
    assert await compute_scores(inputs) == expected


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("bert", {"num_labels": 3}),
        ("roberta", {"num_labels": 4, "problem_type": "multi_label_classification"}),
        ("distilbert", {"num_labels": 1}),
        ("deberta-v2", {"num_labels": 1, "problem_type": "regression"}),
    ],
)
async def test_texts_and_pairs_match_pipeline(load, tmp_path, architecture, options):
    path = checkpoints.build_checkpoint(tmp_path, architecture, hf.AutoModelForSequenceClassification, **options)
    model = await load(ClassificationModel, ClassifierConfig(model=path))
    await assert_matches_pipeline(model, path, [*make_mixed_texts(), make_text(400), *PAIRS[:-1]])
    assert (await model.classify(ClassifyRequest(inputs=PAIRS))).truncated == [1, 2, 3, 4]
    with pytest.raises(BadRequestError, match="input 1 is longer"):
        await model.classify(ClassifyRequest(inputs=PAIRS, truncate="none"))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        pytest.param(
            "facebook/bart-large-mnli",
            marks=pytest.mark.skipif(not os.environ.get("LARGE_MODELS"), reason="1.6 GB; set LARGE_MODELS=1"),
        ),
    ],
)
async def test_real_checkpoints_match_pipeline(load, name):
    inputs = [
        "I loved this film.",
        "A dull, slow mess.",
        ["A man plays a guitar.", "Someone makes music."],
        ["It rains.", "It is dry."],
    ]
    await assert_matches_pipeline(await load(ClassificationModel, ClassifierConfig(model=name)), name, inputs)
