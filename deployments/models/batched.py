"""The base class of the models that need one forward pass for each input, and the path of their requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from deployments.engine.encode.batcher import Batcher, BatcherResult, check_finite
from deployments.engine.offload import run_in_thread
from deployments.engine.tokenizer import TokenizedInput
from deployments.models.base import Model

# Below both limits, tokenizing on the event loop takes less time than a switch to a thread.
_MAX_INLINE_TOKENS = 256
_MAX_INLINE_CHARACTERS = 1024


@dataclass
class TokenizedRequest:
    sequences: list[TokenizedInput]
    truncated_indices: list[int] = field(default_factory=list)

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))


class BatchedModel(Model):
    worker: Batcher

    async def _tokenize_and_run(
        self, character_counts: Sequence[int], tokenize: Callable[[], TokenizedRequest], *, unbatched: bool = False
    ) -> tuple[TokenizedRequest, BatcherResult]:
        """Call `tokenize`, run its sequences through the batcher, and return the results of both.

        Raise OverloadedError before tokenizing if the queue has no capacity for inputs of `character_counts`.
        """
        with self.worker.admit_request(character_counts) as request:
            if request.remaining_token_count < _MAX_INLINE_TOKENS and sum(character_counts) < _MAX_INLINE_CHARACTERS:
                tokenized = tokenize()
            else:
                tokenized = await run_in_thread(tokenize)
            return tokenized, await self.worker.run_request(request, tokenized.sequences, unbatched=unbatched)

    def _check_embeddable(self, sequences: list[TokenizedInput]) -> None:
        """Raise BadRequestError if a sequence has a token id beyond the model's embedding table."""
        for index, sequence in enumerate(sequences):
            self.tokenizer.check_embeddable(sequence.ids, f"input {index}")


def stack_finite_outputs(outputs: list[np.ndarray]) -> np.ndarray:
    """Stack outputs of one shape into (inputs, size). Raise ServiceError if one contains NaN or infinity."""
    stacked = np.array(outputs) if outputs else np.empty((0, 0), dtype=np.float32)
    check_finite(stacked)
    return stacked
