"""A synthetic three-label task with a fake embedder and reference. tests/stored/state-2 was trained on it."""

import numpy as np

from deployments.common.errors import ContextLengthError, UnavailableError
from deployments.schemas.embedding import Embeddings
from deployments.schemas.verification.fingerprint import ANY_TASK, LoadedModel, ModelFingerprint
from deployments.schemas.verification.messages import LabelPrediction, PredictionBatch, Prompt
from deployments.schemas.verification.task import TaskDefinition

LABELS = ["red", "green", "lost"]
TASK = TaskDefinition(template="{text}", labels=LABELS)
FINGERPRINT = ModelFingerprint(
    weights="w", tokenizer="", quantization="none", dtype="", template="", answer_ids=[], probes=[]
)


def make_text(number):
    """An odd number's text names its label. For most others, only the embedder can derive it from the number."""
    return f"{LABELS[number % 3] if number % 2 else 'plain'} {number:06}"


def get_label(text):
    number = int(text.split()[1])
    return LABELS[(number + (number % 20 == 0) * (number // 60)) % 3]


def embed_text(text):
    number = int(text.split()[1]) if text[-1].isdigit() else 1
    return np.eye(3, dtype=np.float32)[number % 3] * (number % 20 > 0) + np.sin(number * np.arange(1, 4)) / 10


class FakeModels:
    """Serves as the reference and as the embedder. A text that contains "!" is too long."""

    def __init__(self):
        self.scored_prompts = []
        self.embedded_texts = []
        self.get_label = get_label
        self.vector_offset = 0
        self.embedder_down = False

    async def score_prompts(self, prompts, _definitions=None, _thresholds=None):
        if any("!" in prompt.text for prompt in prompts):
            raise ContextLengthError("too long")
        self.scored_prompts += prompts
        model = LoadedModel(source="", fingerprints={ANY_TASK: FINGERPRINT})
        return PredictionBatch([LabelPrediction(self.get_label(prompt.text), 3.0) for prompt in prompts], model)

    async def get_fingerprint(self, _task):
        return FINGERPRINT

    async def embed(self, request):
        if self.embedder_down:
            raise UnavailableError("down")
        self.embedded_texts += request.texts[1:]
        return Embeddings(np.stack([embed_text(text) for text in request.texts]) + self.vector_offset, [], [])


async def verify_texts(cascade, texts):
    """Return each text's verdict or error under the task `t`, once the audits are done."""
    prompts = [Prompt(task="t", fields={"text": text}) for text in texts]
    return [result.outcome for result in await cascade.verify_prompts(prompts, wait_for_audits=True)]
